#include "datapath/event_pipe.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <vector>

#include <absl/strings/str_cat.h>

#include "datapath/log.h"

namespace verbsd::datapath {

EventPipe::EventPipe(size_t record_size) : record_size_(record_size) {
  std::array<int, 2> ends{};
  CheckCall(pipe2(ends.data(), O_CLOEXEC), "creating an event channel");
  read_end_ = UniqueFd(ends[0]);
  write_end_ = UniqueFd(ends[1]);
  CheckCall(fcntl(write_end(), F_SETFL, O_NONBLOCK), "creating an event channel");
  // All of the daemon's pipes count against fs.pipe-user-pages-soft, so each grows only by need.
  fcntl(write_end(), F_SETPIPE_SZ, 2 * getpagesize());
}

uint64_t EventPipe::inode() const {
  struct stat status {};
  CheckCall(fstat(write_end(), &status), "examining an event channel");
  return status.st_ino;
}

bool EventPipe::Post(Bytes records) {
  // Enough for two events from each of a context's QPs.
  constexpr int kLargest = 1 << 20;
  while (write(write_end(), records.data(), records.size()) < 0) {
    if (errno != EAGAIN) return false;
    const int size = fcntl(write_end(), F_GETPIPE_SZ);
    if (size >= kLargest || fcntl(write_end(), F_SETPIPE_SZ, 2 * size) < 0) return false;
  }
  return true;
}

size_t EventPipe::unread() const {
  int bytes = 0;
  ioctl(write_end(), FIONREAD, &bytes);
  return static_cast<size_t>(bytes);
}

uint32_t EventPipe::Withdraw(uint64_t object) {
  std::vector<uint8_t> buffer(unread());
  if (buffer.empty()) return 0;
  // Opened afresh, since the application decides whether its own end blocks.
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
      continue;
    }
    // Only so much is written whole or not at all.
    if (kept.size() + record_size_ > PIPE_BUF) Post(std::exchange(kept, {}));
    kept.insert(kept.end(), records.begin(), records.first(record_size_).end());
  }
  if (!kept.empty()) Post(kept);
  return withdrawn;
}

}  // namespace verbsd::datapath
