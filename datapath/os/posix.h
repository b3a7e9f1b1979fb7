#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string>
#include <system_error>
#include <utility>

#include "protocol/bytes.h"
#include "protocol/time.h"

// These wrap system calls and own kernel resources. Set-up may throw; moving packets never does.
namespace verbsd {

// Returns the result of a system call, or throws its errno with `doing` as the message.
template <typename Result>
Result CheckCall(Result result, const std::string& doing) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), doing);
  return result;
}

inline Time Now() { return std::chrono::steady_clock::now(); }

// Returns this process's soft limit on a resource such as RLIMIT_NOFILE, or UINT64_MAX for none.
inline uint64_t ResourceLimit(int resource) {
  rlimit limit{};
  const bool limited = getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return limited ? limit.rlim_cur : UINT64_MAX;
}

// The value comes from the kernel, since keys, QP numbers and initial PSNs must not be guessable.
template <typename T = uint32_t>
T Random() {
  T value{};
  CheckCall(getrandom(&value, sizeof value, 0), "drawing a random number");
  return value;
}

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

inline UniqueFd MakeEventFd() {
  return UniqueFd(CheckCall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "creating an eventfd"));
}

// Returns a signalfd. Call it before any thread starts, so that each inherits the signal mask.
inline UniqueFd CatchSignals(std::initializer_list<int> wanted) {
  sigset_t signals{};
  for (const int signal : wanted) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return UniqueFd(CheckCall(signalfd(-1, &signals, SFD_CLOEXEC), "catching signals"));
}

// Keeps the numbers of closed standard streams from going to our own sockets and files, which would
// then get our messages. After an exec they are closed again.
inline void ReserveStandardStreams() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) >= 0) continue;
    CheckCall(open("/dev/null", O_RDWR | O_CLOEXEC), "opening /dev/null");
  }
}

// Sets SO_SNDBUF or SO_RCVBUF, above the sysctl limit if the process has the privilege.
inline void SetBufferSize(int socket, int option, int bytes) {
  const int forced = option == SO_SNDBUF ? SO_SNDBUFFORCE : SO_RCVBUFFORCE;
  if (setsockopt(socket, SOL_SOCKET, forced, &bytes, sizeof bytes) != 0) {
    setsockopt(socket, SOL_SOCKET, option, &bytes, sizeof bytes);
  }
}

// A shared, writable mapping of part of a file.
class Mapping {
 public:
  Mapping() = default;
  Mapping(int fd, size_t size, off_t offset = 0) {
    void* start =
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, offset);
    CheckCall(start == MAP_FAILED ? -1 : 0, "mapping shared memory");
    madvise(start, size, MADV_DONTDUMP);
    bytes_ = {static_cast<uint8_t*>(start), size};
  }
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping() {
    if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
  }

  MutableBytes bytes() const { return bytes_; }

 private:
  MutableBytes bytes_;
};

}  // namespace verbsd
