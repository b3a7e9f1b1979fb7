#include "datapath/queues/event_pipe.h"

#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <vector>

#include <absl/strings/str_cat.h>

#include "datapath/os/log.h"

namespace verbsd::datapath {
namespace {

EventBacklog::Record ToRecord(Bytes bytes) {
  EventBacklog::Record record{};
  std::ranges::copy(bytes, AsMutableBytes(record).begin());
  return record;
}

}  // namespace

EventPipe::EventPipe(size_t record_size, TimerWheel& timers)
    : record_size_(record_size), timers_(timers) {
  std::array<int, 2> ends{};
  CheckCall(pipe2(ends.data(), O_CLOEXEC), "creating an event channel");
  read_end_ = UniqueFd(ends[0]);
  write_end_ = UniqueFd(ends[1]);
  CheckCall(fcntl(write_end(), F_SETFL, O_NONBLOCK), "creating an event channel");
  // All of the daemon's pipes count against fs.pipe-user-pages-soft, so each grows on demand.
  fcntl(write_end(), F_SETPIPE_SZ, 2 * getpagesize());
}

uint64_t EventPipe::inode() const {
  struct stat status {};
  CheckCall(fstat(write_end(), &status), "examining an event channel");
  return status.st_ino;
}

Failure<int> EventPipe::Write(Bytes records) {
  // This is enough for two events from each of a context's QPs.
  constexpr int kLargest = 1 << 20;
  while (write(write_end(), records.data(), records.size()) < 0) {
    if (errno != EAGAIN) return errno;
    const int size = fcntl(write_end(), F_GETPIPE_SZ);
    if (size >= kLargest || fcntl(write_end(), F_SETPIPE_SZ, 2 * size) < 0) return EAGAIN;
  }
  return {};
}

bool EventPipe::Post(Bytes record) {
  const Failure<int> error = backlog_.empty() ? Write(record) : EAGAIN;
  if (error == EPIPE) return false;
  if (error) {
    backlog_.PushBack(ToRecord(record));
    timers_.ArmBy(*this, Now() + kRetryWhileUnread);
  }
  return true;
}

void EventPipe::OnExpiry(Time now) {
  const bool is_read = Refill();
  if (backlog_.empty()) return;
  timers_.ArmBy(*this, now + (is_read ? kRetryWhileRead : kRetryWhileUnread));
}

size_t EventPipe::UnreadBytes() const {
  int unread = 0;
  return ioctl(write_end(), FIONREAD, &unread) == 0 ? static_cast<size_t>(unread) : 0;
}

bool EventPipe::Refill() {
  if (backlog_.empty()) return false;
  std::vector<uint8_t> records;
  const size_t unread = UnreadBytes();
  while (!backlog_.empty() && unread + records.size() + record_size_ <= kWindow) {
    const EventBacklog::Record record = backlog_.PopFront();
    const Bytes bytes = AsBytes(record).first(record_size_);
    records.insert(records.end(), bytes.begin(), bytes.end());
  }
  PutBack(records);
  return !records.empty();
}

void EventPipe::PutBack(Bytes records) {
  const Bytes oldest = records.first(std::min(records.size(), kWindow));
  if (!oldest.empty() && Write(oldest) != EAGAIN) records = records.subspan(oldest.size());
  for (; !records.empty(); records = records.first(records.size() - record_size_)) {
    backlog_.PushFront(ToRecord(records.last(record_size_)));
  }
}

uint32_t EventPipe::Withdraw(uint64_t object) {
  const uint32_t withdrawn = WithdrawFromPipe(object) + backlog_.Withdraw(object);
  OnExpiry(Now());
  return withdrawn;
}

// Takes all records out, and puts the other objects' back.
uint32_t EventPipe::WithdrawFromPipe(uint64_t object) {
  std::vector<uint8_t> buffer(UnreadBytes());
  if (buffer.empty()) return 0;
  // The pipe is opened again, since the application decides whether its own read end blocks.
  const UniqueFd reader(
      open(absl::StrCat("/proc/self/fd/", write_end()).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!reader) {
    Log(Severity::kWarning, "out of file descriptors: a destroyed object's events stay unread");
    return 0;
  }
  const ssize_t size = read(reader.get(), buffer.data(), buffer.size());

  uint32_t withdrawn = 0;
  std::vector<uint8_t> kept;
  Bytes records(buffer.data(), size > 0 ? static_cast<size_t>(size) : 0);
  for (; records.size() >= record_size_; records = records.subspan(record_size_)) {
    if (Bytes front = records; Take<uint64_t>(front) == object) {
      ++withdrawn;
    } else {
      kept.insert(kept.end(), records.begin(), records.first(record_size_).end());
    }
  }
  PutBack(kept);
  return withdrawn;
}

}  // namespace verbsd::datapath
