#include "datapath/queues/event_pipe.h"

#include <sys/stat.h>

#include <algorithm>
#include <vector>

#include "verbs_shim/abi/messages.h"

namespace verbsd::datapath {
namespace {

EventBacklog::Record ToRecord(Bytes bytes) {
  EventBacklog::Record record{};
  std::ranges::copy(bytes, AsMutableBytes(record).begin());
  return record;
}

// Returns the write end.
UniqueFd OpenPipe(UniqueFd& read_end) {
  std::array<int, 2> ends{};
  CheckCall(pipe2(ends.data(), O_CLOEXEC), "creating an event channel");
  read_end = UniqueFd(ends[0]);
  UniqueFd write_end(ends[1]);
  CheckCall(fcntl(write_end.get(), F_SETFL, O_NONBLOCK), "creating an event channel");
  // All of the daemon's pipes count against fs.pipe-user-pages-soft, so each grows on demand.
  fcntl(write_end.get(), F_SETPIPE_SZ, 2 * getpagesize());
  return write_end;
}

}  // namespace

EventPipe::EventPipe(size_t record_size, TimerWheel& timers, Carriers& carriers)
    : record_size_(record_size), timers_(timers), write_end_(OpenPipe(read_end_), carriers) {}

uint64_t EventPipe::inode() const {
  struct stat status {};
  CheckCall(fstat(write_end(), &status), "examining an event channel");
  return status.st_ino;
}

bool EventPipe::Post(Bytes record) {
  const Failure<int> error = backlog_.empty() ? write_end_.Write(record) : EAGAIN;
  if (error == EPIPE) return false;
  if (error) backlog_.PushBack(ToRecord(record));
  if (error || write_end_.has_late_bytes()) timers_.ArmBy(*this, Now() + kRetryWhileUnread);
  return true;
}

void EventPipe::OnExpiry(Time now) {
  const std::vector<uint8_t> late = write_end_.TakeLateBytes();
  PutBack(Bytes(late).first(late.size() - late.size() % record_size_));
  const bool is_read = Refill();
  if (backlog_.empty() && !write_end_.has_late_bytes()) return;
  timers_.ArmBy(*this, now + (is_read ? kRetryWhileRead : kRetryWhileUnread));
}

bool EventPipe::Refill() {
  if (backlog_.empty()) return false;
  std::vector<uint8_t> records;
  const size_t unread = write_end_.UnreadBytes().value_or(kWindow);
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
  if (!oldest.empty() && write_end_.Write(oldest) != EAGAIN)
    records = records.subspan(oldest.size());
  for (; !records.empty(); records = records.first(records.size() - record_size_)) {
    backlog_.PushFront(ToRecord(records.last(record_size_)));
  }
}

// Takes all records out of the pipe, and puts the other objects' back.
uint32_t EventPipe::Withdraw(uint64_t object) {
  const std::optional<std::vector<uint8_t>> unread = write_end_.ReadBack();
  if (!unread) {
    timers_.ArmBy(*this, Now() + kRetryWhileUnread);
    Refuse(abi::kAskAgain, "the program holds the lock of its event channel");
  }
  uint32_t withdrawn = backlog_.Withdraw(object);
  std::vector<uint8_t> kept;
  Bytes records = *unread;
  for (; records.size() >= record_size_; records = records.subspan(record_size_)) {
    if (Bytes front = records; Take<uint64_t>(front) == object) {
      ++withdrawn;
    } else {
      kept.insert(kept.end(), records.begin(), records.first(record_size_).end());
    }
  }
  PutBack(kept);
  OnExpiry(Now());
  return withdrawn;
}

}  // namespace verbsd::datapath
