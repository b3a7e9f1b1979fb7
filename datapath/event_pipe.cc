#include "datapath/event_pipe.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <array>
#include <vector>

#include <absl/strings/str_cat.h>

namespace verbsd::datapath {

EventPipe::EventPipe(size_t record_size) : record_size_(record_size) {
  std::array<int, 2> ends{};
  CheckCall(pipe2(ends.data(), O_CLOEXEC), "creating an event channel");
  read_end_ = UniqueFd(ends[0]);
  write_end_ = UniqueFd(ends[1]);
  CheckCall(fcntl(write_end(), F_SETFL, O_NONBLOCK), "creating an event channel");
}

uint64_t EventPipe::inode() const {
  struct stat status {};
  CheckCall(fstat(write_end(), &status), "examining an event channel");
  return status.st_ino;
}

bool EventPipe::Post(Bytes record) {
  // Enough for two events from each of a context's QPs.
  constexpr int kLargest = 1 << 20;
  const auto post = [&] { return write(write_end(), record.data(), record.size()) > 0; };
  return post() || (errno == EAGAIN && fcntl(write_end(), F_SETPIPE_SZ, kLargest) >= 0 && post());
}

uint32_t EventPipe::Withdraw(uint64_t object) {
  int unread = 0;
  if (ioctl(write_end(), FIONREAD, &unread) != 0 || unread == 0) return 0;
  // Opened afresh, since the application decides whether its own end blocks.
  const UniqueFd reader(
      open(absl::StrCat("/proc/self/fd/", write_end()).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  std::vector<uint8_t> buffer(static_cast<size_t>(unread));
  const ssize_t size = read(reader.get(), buffer.data(), buffer.size());

  uint32_t withdrawn = 0;
  Bytes records(buffer.data(), size > 0 ? static_cast<size_t>(size) : 0);
  for (; records.size() >= record_size_; records = records.subspan(record_size_)) {
    if (Bytes front = records; Take<uint64_t>(front) == object) {
      ++withdrawn;
    } else {
      Post(records.first(record_size_));
    }
  }
  return withdrawn;
}

}  // namespace verbsd::datapath
