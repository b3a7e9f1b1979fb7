#pragma once

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <fstream>
#include <thread>

#include <gtest/gtest.h>

namespace verbsd {

// A splice to a full socket holds the lock of the pipe that it reads, until the socket is drained.
class Splice {
 public:
  // It takes the pipe's first eight bytes.
  explicit Splice(int pipe) {
    socketpair(AF_UNIX, SOCK_STREAM, 0, sockets_.data());
    for (const uint64_t filler = 0; send(sockets_[0], &filler, 8, MSG_DONTWAIT) > 0;) ++fillers_;
    thread_ = std::jthread([this, pipe] {
      tid_ = gettid();
      EXPECT_EQ(splice(pipe, nullptr, sockets_[0], nullptr, 8, 0), 8);
    });
    // The call is known by its first argument, since under an emulator its number is the host's.
    for (long call = 0, from = -1; from != pipe; std::this_thread::yield()) {
      std::ifstream("/proc/self/task/" + std::to_string(tid_) + "/syscall") >> call >> std::hex >>
          from;
    }
  }

  void End() const {
    uint64_t next = 0;
    for (int i = 0; i <= fillers_; ++i) recv(sockets_[1], &next, 8, 0);
  }

 private:
  std::array<int, 2> sockets_{};
  int fillers_ = 0;
  std::atomic<pid_t> tid_ = 0;
  std::jthread thread_;
};

}  // namespace verbsd
