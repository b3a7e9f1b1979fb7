#include "verbs_shim/check/report.h"

#include <cstdarg>
#include <cstdio>
#include <ctime>

namespace verbsd::shim {
namespace {

// This follows cma_id_private in librdmacm, which has kept its layout since before rdma-core 33.
struct LibraryCmId {
  std::array<uint8_t, 352> before_event;
  uint64_t event;  // rdma_destroy_id itself acknowledges the event that a synchronous id holds.
  std::array<uint8_t, 56> after_event;
  uint64_t device, connect, connect_size;
  uint32_t events_completed, connect_error, is_synchronous;
  pthread_cond_t condition;
  pthread_mutex_t mutex;
  uint32_t number;
};

}  // namespace

void Report(Connection& connection, abi::Finding finding, const char* format, ...) {
  const int saved_errno = errno;
  std::array<char, 512> text{};
  va_list arguments;
  va_start(arguments, format);
  (void)std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  ReplyMessage reply;
  connection.Call({.call = abi::Call::kReportFinding, .argument = static_cast<uint64_t>(finding)},
                  BytesOf(text).first(std::strlen(text.data())), reply);
  errno = saved_errno;
}

uint32_t AwaitAcknowledgements(Connection& connection, const char* call, const char* object,
                               const char* remedy, const uint32_t& acknowledged,
                               uint32_t reported) {
  constexpr timespec kInterval{.tv_nsec = 1'000'000};
  constexpr int kIntervals = 10'000;
  const auto count = [&] { return __atomic_load_n(&acknowledged, __ATOMIC_RELAXED); };
  for (int waited = 0; waited < kIntervals && count() != reported && HasOtherThreads(); ++waited) {
    nanosleep(&kInterval, nullptr);
  }
  const uint32_t seen = count();
  if (seen != reported) {
    Report(connection, abi::Finding::kEvents,
           "%s would never return: the program has read %u events of %s, and acknowledged %u: call "
           "%s once for each event first",
           call, reported, object, seen, remedy);
  }
  return seen;
}

uint32_t AwaitCmAcknowledgements(Connection& connection, uint64_t id, uint32_t number,
                                 uint32_t reported) {
  LibraryCmId copy{};
  if (ReadOwnMemory(id, &copy, sizeof copy) != 0 || copy.number != number || copy.event != 0 ||
      copy.events_completed >= reported) {
    return reported;
  }
  std::array<char, 32> object{};
  (void)std::snprintf(object.data(), object.size(), "CM ID %p", reinterpret_cast<void*>(id));
  return AwaitAcknowledgements(connection, "rdma_destroy_id", object.data(), "rdma_ack_cm_event",
                               reinterpret_cast<LibraryCmId*>(id)->events_completed, reported);
}

}  // namespace verbsd::shim
