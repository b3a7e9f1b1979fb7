#include "datapath/queues/pipe_end.h"

#include <sys/ioctl.h>

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "datapath/os/log.h"

namespace verbsd::datapath {

struct PipeEnd::Call final : BlockingCall {
  explicit Call(UniqueFd write_end) : fd(std::move(write_end)) {}

  void Run() override {
    if (operation == Operation::kReadBack) return ReadBack();
    result = operation == Operation::kWrite ? Write() : Count();
    if (result != EAGAIN) bytes.clear();
  }

  int Write() const {
    // This is enough for two events from each of a context's QPs.
    constexpr int kLargest = 1 << 20;
    while (write(fd.get(), bytes.data(), bytes.size()) < 0) {
      if (errno != EAGAIN) return errno;
      const int size = fcntl(fd.get(), F_GETPIPE_SZ);
      if (size >= kLargest || fcntl(fd.get(), F_SETPIPE_SZ, 2 * size) < 0) return EAGAIN;
    }
    return 0;
  }

  int Count() const {
    int unread = 0;
    return ioctl(fd.get(), FIONREAD, &unread) == 0 ? unread : 0;
  }

  void ReadBack() {
    bytes.resize(Count());
    if (bytes.empty()) return;
    // The pipe is opened again, since the application decides whether its own read end blocks.
    const UniqueFd reader(
        open(absl::StrCat("/proc/self/fd/", fd.get()).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (!reader) {
      Log(Severity::kWarning, "out of file descriptors: a destroyed object's events stay unread");
      return bytes.clear();
    }
    bytes.resize(std::max<ssize_t>(read(reader.get(), bytes.data(), bytes.size()), 0));
  }

  UniqueFd fd;
  Operation operation = Operation::kWrite;
  std::vector<uint8_t> bytes;
  int result = 0;
};

PipeEnd::PipeEnd(UniqueFd write_end, Carriers& carriers)
    : carriers_(carriers), call_(std::make_shared<Call>(std::move(write_end))) {}

// Closing takes the lock too. A call that is still running does it when it ends.
PipeEnd::~PipeEnd() {
  carriers_.Call(MakeBlockingCall([call = std::move(call_)]() mutable { call.reset(); }));
}

int PipeEnd::fd() const { return call_->fd.get(); }

// Late bytes are older than whatever could be written, so the stall lasts until they are taken.
bool PipeEnd::is_stalled() const { return has_late_bytes_ || call_->is_running(); }

bool PipeEnd::Make(Operation operation) {
  call_->operation = operation;
  return carriers_.Call(call_);
}

Failure<int> PipeEnd::Write(Bytes bytes) {
  if (is_stalled()) return EAGAIN;
  call_->bytes.assign(bytes.begin(), bytes.end());
  has_late_bytes_ = !Make(Operation::kWrite);
  if (!has_late_bytes_ && call_->result != 0) return call_->result;
  return {};
}

std::optional<size_t> PipeEnd::UnreadBytes() {
  if (is_stalled() || !Make(Operation::kCount)) return std::nullopt;
  return call_->result;
}

std::optional<std::vector<uint8_t>> PipeEnd::ReadBack() {
  if (is_stalled()) return std::nullopt;
  has_late_bytes_ = !Make(Operation::kReadBack);
  if (has_late_bytes_) return std::nullopt;
  return std::exchange(call_->bytes, {});
}

std::vector<uint8_t> PipeEnd::TakeLateBytes() {
  if (!has_late_bytes_ || call_->is_running()) return {};
  has_late_bytes_ = false;
  return std::exchange(call_->bytes, {});
}

}  // namespace verbsd::datapath
