#include "verbs_shim/verbs/cm_channel.h"

#include <sys/timerfd.h>

#include <mutex>

#include "verbs_shim/check/report.h"
#include "verbs_shim/core/readiness.h"

namespace verbsd::shim {
namespace {

constexpr timespec kReconnectInterval{.tv_nsec = 200'000'000};

}  // namespace

int CmChannel::Open() {
  auto* channel = new CmChannel;
  if (channel == nullptr) return FailWith(ENOMEM);
  if (const int error = channel->Connect()) {
    delete channel;
    return FailWith(error);
  }
  return InstallEventFile(channel->notifications_.get(), channel);
}

CmChannel::~CmChannel() {
  notifications_.Close();
  timer_.Close();
}

void CmChannel::Release() {
  if (connection_.inherited()) return;
  const std::lock_guard lock(mutex_);
  connection_.Close();
}

int CmChannel::Connect() {
  ReplyMessage reply;
  int error = connection_.Open();
  if (error == 0) {
    error =
        connection_.Call({.call = abi::Call::kOpenCm, .run = RunNumber()}, VisibleDevices(), reply);
  }
  if (error != 0) {
    connection_.Close();
    return error;
  }
  token_ = reply.header.token;
  is_checked_ = reply.header.is_checked != 0;
  notifications_.Adopt(reply.descriptors.fds[0]);
  return 0;
}

void CmChannel::Recover(int fd) {
  if (closing()) return;
  if (!std::exchange(awaits_daemon_, true)) {
    RemoveEventSource(fd, notifications_.get());
    ledger_.OnDaemonLost();
  }
  if (Connect() == 0) {
    awaits_daemon_ = false;
    AddEventSource(fd, notifications_.get());
    ledger_.Restore(connection_);
  }
  if (timer_.get() < 0) timer_.Adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  UpdateTimer(fd);
}

// The timer never stops, since a thread in GetEvent may be waiting for it.
void CmChannel::UpdateTimer(int fd) {
  const bool has_events = ledger_.has_removal_events();
  const itimerspec setting{.it_interval = kReconnectInterval,
                           .it_value = has_events ? timespec{.tv_nsec = 1} : kReconnectInterval};
  timerfd_settime(timer_.get(), 0, &setting, nullptr);
  if (has_events || (awaits_daemon_ && ledger_.has_listeners())) {
    AddEventSource(fd, timer_.get());
  } else {
    RemoveEventSource(fd, timer_.get());
  }
}

bool CmChannel::MustWait(std::span<const uint8_t> written) const {
  const CmCommand command{written};
  return !connection_.inherited() && command.is_well_formed() &&
         command.code() == RDMA_USER_CM_CMD_GET_EVENT;
}

int CmChannel::GetEvent(int fd, uint64_t serial, std::span<const uint8_t> written) {
  const bool may_wait = !IsNonBlocking(fd);
  for (;;) {
    int source = -1;
    bool is_timer = false;
    {
      const Uninterrupted uninterrupted;
      const FileRef file(fd);
      if (!file || file->serial() != serial || file->closing()) break;
      auto& channel = static_cast<CmChannel&>(*file);
      const std::lock_guard lock(channel.mutex_);
      const int error = channel.TryGetEvent(fd, {written});
      if (error != EAGAIN || !may_wait) return error;
      if (channel.closing()) break;
      is_timer = channel.awaits_daemon_;
      source = (is_timer ? channel.timer_ : channel.notifications_).get();
      if (source < 0) return ENODEV;
    }
    // The thread may be cancelled here, or leave by a signal handler, so it only peeks at the byte.
    uint64_t unused = 0;
    const ssize_t size =
        is_timer ? read(source, &unused, sizeof unused) : recv(source, &unused, 1, MSG_PEEK);
    if (size < 0 && errno == EINTR) return EINTR;
  }
  // Another thread has closed the channel. The kernel leaves a blocking call asleep, and programs
  // rely on that: rping would exit with an error.
  if (!may_wait) return EBADF;
  for (;;) pause();
}

int CmChannel::TryGetEvent(int fd, const CmCommand& command) {
  if (!connection_.lost() && !ledger_.has_removal_events()) {
    // Another thread may have taken the byte first, or the daemon withdrawn the event.
    char byte = 0;
    const ssize_t size = recv(notifications_.GetChecked(), &byte, 1, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) return EAGAIN;
    if (size != 1) connection_.Close();
    if (const int error = Forward(command); !connection_.lost()) return error;
  }
  if (connection_.lost()) Recover(fd);
  if (!ledger_.has_removal_events()) return EAGAIN;
  command.Respond(BytesOf(ledger_.TakeRemovalEvent()));
  UpdateTimer(fd);
  return 0;
}

int CmChannel::Write(int fd, std::span<const uint8_t> written) {
  const CmCommand command{written};
  if (closing()) return EBADF;
  if (!command.is_well_formed()) return EINVAL;
  if (connection_.inherited()) return ENODEV;
  if (command.code() == RDMA_USER_CM_CMD_MIGRATE_ID) return Migrate(fd, command);
  if (command.code() == RDMA_USER_CM_CMD_DESTROY_ID) return DestroyAndCheckId(fd, command);
  const std::lock_guard lock(mutex_);
  if (const int error = Forward(command); !connection_.lost()) return error;
  Recover(fd);
  return Forward(command);
}

int CmChannel::Forward(const CmCommand& command) {
  CmCommand sent = command;
  std::array<uint8_t, abi::kMaxBody> with_value;
  if (command.code() == RDMA_USER_CM_CMD_SET_OPTION) {
    // The daemon cannot follow the pointer to the value, so the value follows the command.
    const auto option = command.body<rdma_ucm_set_option>();
    if (command.bytes.size() + option.optlen > with_value.size()) return EINVAL;
    std::ranges::copy(command.bytes, with_value.begin());
    std::memcpy(with_value.data() + command.bytes.size(),
                reinterpret_cast<const void*>(option.optval), option.optlen);
    sent.bytes = std::span(with_value).first(command.bytes.size() + option.optlen);
  }
  ReplyMessage reply;
  const int error = connection_.Call({.call = abi::Call::kUcma}, sent.bytes, reply);
  if (error != 0) return error == EIO ? ENODEV : error;
  const std::span response = std::span(reply.body).first(reply.size);
  ledger_.Record(sent, response);
  command.Respond(response);
  return 0;
}

// The thread that is to acknowledge an event may need the lock first.
int CmChannel::DestroyAndCheckId(int fd, const CmCommand& command) {
  const auto body = command.body<rdma_ucm_destroy_id>();
  uint64_t object = 0;
  {
    const std::lock_guard lock(mutex_);
    if (is_checked_) object = ledger_.UserHandleOf(body.id);
    if (const int error = DestroyId(fd, command); error != 0 || object == 0) return error;
  }
  uint32_t& reported = reinterpret_cast<rdma_ucm_destroy_id_resp*>(body.response)->events_reported;
  reported = AwaitCmAcknowledgements(connection_, object, body.id, reported);
  return 0;
}

// This succeeds even if the id has gone with its daemon, since librdmacm would not free it
// otherwise.
int CmChannel::DestroyId(int fd, const CmCommand& command) {
  const int error = Forward(command);
  if (connection_.lost()) Recover(fd);
  const std::optional<uint32_t> reported = ledger_.Destroy(command.body<rdma_ucm_destroy_id>().id);
  if (!reported) return error;
  if (error == ENODEV) Forward(command);  // Recover may have made it again.
  command.Respond(BytesOf(rdma_ucm_destroy_id_resp{*reported}));
  UpdateTimer(fd);
  return 0;
}

int CmChannel::Migrate(int fd, const CmCommand& command) {
  const auto migrate = command.body<rdma_ucm_migrate_id>();
  const FileRef file(static_cast<int>(migrate.fd));
  if (!file || file->kind() != Kind::kCmChannel) return EINVAL;
  auto& from = static_cast<CmChannel&>(*file);
  if (from.connection_.inherited()) return ENODEV;
  // The locks are taken in the order of their addresses.
  const std::lock_guard first(std::min(this, &from)->mutex_);
  std::optional<std::lock_guard<Mutex>> second;
  if (&from != this) second.emplace(std::max(this, &from)->mutex_);

  ReplyMessage reply;
  const auto call = [&] {
    if (from.ledger_.IsRemoved(migrate.id)) return ENODEV;
    return connection_.Call({.call = abi::Call::kUcma, .argument = from.token_}, command.bytes,
                            reply);
  };
  int error = call();
  if (connection_.lost()) {
    Recover(fd);
    error = call();
  }
  if (error != 0) return error == EIO ? ENODEV : error;
  from.ledger_.MoveTo(ledger_, migrate.id);
  command.Respond(std::span(reply.body).first(reply.size));
  return 0;
}

}  // namespace verbsd::shim
