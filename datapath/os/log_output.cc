#include "datapath/os/log_output.h"

#include <poll.h>
#include <sys/stat.h>

#include <absl/strings/str_cat.h>

namespace verbsd {

LogOutput::LogOutput(int fd) : inherited_(fd) {
  struct stat status {};
  fstat(fd, &status);
  is_socket_ = S_ISSOCK(status.st_mode);
  if (!S_ISFIFO(status.st_mode) && !isatty(fd)) return;
  reopened_ = UniqueFd(open(absl::StrCat("/proc/self/fd/", fd).c_str(),
                            O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
}

bool LogOutput::Write(const std::string& line) {
  if (!Flush()) return false;
  const ssize_t written = WriteSome(line);
  if (written > 0) rest_ = line.substr(written);
  return written > 0;
}

bool LogOutput::Flush() {
  while (!rest_.empty()) {
    const ssize_t written = WriteSome(rest_);
    if (written <= 0) return false;
    rest_.erase(0, written);
  }
  return true;
}

ssize_t LogOutput::WriteSome(const std::string& text) const {
  if (is_socket_) return send(inherited_, text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (reopened_) return write(reopened_.get(), text.data(), text.size());
  // This is a file, or another user's pipe or terminal, which cannot be opened again.
  pollfd room{.fd = inherited_, .events = POLLOUT};
  if (poll(&room, 1, 0) != 0) return write(inherited_, text.data(), text.size());
  errno = EAGAIN;
  return -1;
}

}  // namespace verbsd
