#include "datapath/eal/dpdk.h"

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_log.h>
#include <rte_mbuf.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <stdexcept>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "datapath/eal/assumed_sysfs.h"
#include "datapath/eal/host_checks.h"
#include "datapath/eal/memif.h"
#include "datapath/os/log.h"
#include "datapath/os/scheduling.h"
#include "datapath/os/thread_sanitizer.h"

#ifdef __SANITIZE_THREAD__
// These libraries guard their descriptors with spin locks, which the sanitizer cannot see. And
// only the control thread ever pauses two workers at once, so the order cannot deadlock.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:librte_eal.so\ncalled_from_lib:librte_net_memif.so\n"
         "deadlock:Worker::BeginPause\n";
}
#endif

namespace verbsd::datapath {
namespace {

constexpr unsigned kBuffersPerWorker = 3072;
constexpr unsigned kCachedBuffers = 128;
// This covers a worker's cache (up to 1.5 times its size), a burst each way and the control thread.
constexpr unsigned kMinBuffersPerWorker = 512;

constexpr size_t kMaxLoggedErrors = 4;

std::mutex logged_errors_mutex;
std::vector<std::string> logged_errors;

// Drivers also log harmless events as errors, as a memif client does while it waits. So DPDK's log
// is kept, and shown only in the message of a later failure.
void RedirectLog() {
  const auto write = [](void*, const char* text, size_t size) -> ssize_t {
    const std::string line(absl::StripAsciiWhitespace({text, size}));
    Log(Severity::kDebug, "DPDK: ", line);
    const std::lock_guard lock(logged_errors_mutex);
    if (logged_errors.size() < kMaxLoggedErrors) logged_errors.push_back(line);
    return static_cast<ssize_t>(size);
  };
  rte_openlog_stream(fopencookie(nullptr, "w", {.write = write}));
}

// A port's rings hold buffers even while it is idle, except that memif has memory of its own.
unsigned BuffersPerWorker(const Dpdk::Options& options) {
  const auto in_rings = static_cast<unsigned>(
      2 * Dpdk::kPortRingSize *
      std::ranges::count_if(options.ports, [](const std::string& port) { return !IsMemif(port); }));
  if (options.buffers_per_worker == 0) return kBuffersPerWorker + in_rings;
  const unsigned least = kMinBuffersPerWorker + in_rings;
  if (options.buffers_per_worker >= least) return options.buffers_per_worker;
  throw std::runtime_error(absl::StrCat(options.buffers_per_worker,
                                        " packet buffers a worker are too few for these links: "
                                        "give at least ",
                                        least, ", or leave the setting out"));
}

// An mbuf has headers, and padding to spread it over memory channels. If it fits in a page, as it
// may on arm64, DPDK does not let it cross one.
uint64_t BytesPerBuffer(uint64_t frame_room) {
  const uint64_t size = frame_room + 1024, page = getpagesize();
  return size <= page ? page / (page / size) : size;
}

// A buffer passes from one thread's cache to another's through the pool's driver.
void AnnotateHandOffs(const rte_mempool* pool) {
  rte_mempool_ops& driver = *rte_mempool_get_ops(pool->ops_index);
  static const rte_mempool_ops original = driver;
  driver.enqueue = [](rte_mempool* to, void* const* buffers, unsigned count) {
    AnnotateRelease(to);
    return original.enqueue(to, buffers, count);
  };
  driver.dequeue = [](rte_mempool* from, void** buffers, unsigned count) {
    const int result = original.dequeue(from, buffers, count);
    AnnotateAcquire(from);
    return result;
  };
}

void InitEal(const Dpdk::Options& options, PageSize pages, uint64_t bytes) {
  // Without --lcores, DPDK pins this thread, and so every later one, to CPU 0.
  std::vector<std::string> arguments{
      "verbsd", "--no-telemetry", "--log-level=*:error",
      absl::StrCat("--lcores=0@(", absl::StrJoin(AllowedCpus(), ","), ")")};
  if (pages == PageSize::kHuge) {
    arguments.emplace_back("--in-memory");
  } else {
    arguments.insert(arguments.end(), {"--no-huge", "--no-shconf", "--iova-mode=va",
                                       absl::StrCat("-m", bytes >> 20)});
  }
  // Without --allow or --no-pci, DPDK would take every NIC that is bound to one of its drivers.
  const size_t without_nics = arguments.size();
  for (const std::string& port : options.ports) {
    if (IsPciAddress(NameOfPort(port))) arguments.push_back("--allow=" + port);
  }
  if (arguments.size() == without_nics) arguments.emplace_back("--no-pci");

  std::vector<char*> argv;
  argv.reserve(arguments.size());
  for (std::string& argument : arguments) argv.push_back(argument.data());
  const AssumedSysfs sysfs;
  RedirectLog();
  if (rte_eal_init(static_cast<int>(argv.size()), argv.data()) < 0) {
    throw std::runtime_error(
        absl::StrCat("cannot start DPDK: ", rte_strerror(rte_errno), Dpdk::TakeLoggedErrors()));
  }
}

}  // namespace

Dpdk::Dpdk(const Options& options)
    : frame_room_(options.ports.empty() ? kFrameRoom : kJumboFrameRoom) {
  const unsigned buffers = BuffersPerWorker(options) * options.workers;
  // The second term is for rings.
  const uint64_t bytes = buffers * BytesPerBuffer(frame_room_) + ((16 + options.workers) << 20);
  const PageSize pages = CheckHost(options.ports, bytes);
  has_huge_pages_ = pages == PageSize::kHuge;
  InitEal(options, pages, bytes);

  pool_ = rte_pktmbuf_pool_create("packets", buffers, kCachedBuffers, 0,
                                  static_cast<uint16_t>(RTE_PKTMBUF_HEADROOM + frame_room_),
                                  SOCKET_ID_ANY);
  if (pool_ == nullptr) {
    throw std::runtime_error(absl::StrCat(
        "cannot make ", buffers, " packet buffers: ", rte_strerror(rte_errno), TakeLoggedErrors()));
  }
  if (kThreadSanitizer) AnnotateHandOffs(pool_);
}

Dpdk::~Dpdk() {
  rte_mempool_free(pool_);
  rte_eal_cleanup();
}

std::string Dpdk::TakeLoggedErrors() {
  const std::lock_guard lock(logged_errors_mutex);
  if (logged_errors.empty()) return "";
  return absl::StrCat(" (", absl::StrJoin(std::exchange(logged_errors, {}), "; "), ")");
}

}  // namespace verbsd::datapath
