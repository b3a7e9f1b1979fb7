#include "datapath/queues/event_pipe.h"

#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>

#include <absl/strings/str_cat.h>

#include "datapath/os/log.h"

namespace verbsd::datapath {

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
  if (error) AddToBacklog(record);
  return true;
}

void EventPipe::AddToBacklog(Bytes records) {
  for (; !records.empty(); records = records.subspan(record_size_)) {
    Record record{};
    std::ranges::copy(records.first(record_size_), AsMutableBytes(record).begin());
    if (backlog_counts_[record]++ == 0) backlog_.push_back(record);
  }
  timers_.ArmBy(*this, Now() + kBacklogRetry);
}

void EventPipe::OnExpiry(Time now) {
  for (int written = 0; !backlog_.empty(); ++written) {
    if (written == kBacklogBatch) return timers_.ArmBy(*this, now + TimerWheel::kTick);
    const Record record = backlog_.front();
    const Failure<int> error = Write(AsBytes(record).first(record_size_));
    if (error == EPIPE) return;
    if (error) return timers_.ArmBy(*this, now + kBacklogRetry);
    backlog_.pop_front();
    if (--backlog_counts_[record] != 0) {
      backlog_.push_back(record);
    } else {
      backlog_counts_.erase(record);
    }
  }
}

uint32_t EventPipe::Withdraw(uint64_t object) {
  uint32_t withdrawn = WithdrawFromPipe(object);
  std::erase_if(backlog_, [&](const Record& record) {
    if (record.front() == object) withdrawn += backlog_counts_.extract(record).mapped();
    return record.front() == object;
  });
  return withdrawn;
}

// Takes all records out, and puts the other objects' back.
uint32_t EventPipe::WithdrawFromPipe(uint64_t object) {
  int unread = 0;
  if (ioctl(write_end(), FIONREAD, &unread) != 0 || unread == 0) return 0;
  std::vector<uint8_t> buffer(unread);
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
  const auto put_back = [&] {
    if (kept.empty()) return;
    if (const Failure<int> error = Write(kept)) AddToBacklog(kept);
    kept.clear();
  };
  Bytes records(buffer.data(), size > 0 ? static_cast<size_t>(size) : 0);
  for (; records.size() >= record_size_; records = records.subspan(record_size_)) {
    if (Bytes front = records; Take<uint64_t>(front) == object) {
      ++withdrawn;
      continue;
    }
    if (kept.size() + record_size_ > PIPE_BUF) put_back();
    kept.insert(kept.end(), records.begin(), records.first(record_size_).end());
  }
  put_back();
  return withdrawn;
}

}  // namespace verbsd::datapath
