#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "verbs_shim/abi/socket.h"
#include "verbs_shim/core/files.h"
#include "verbs_shim/core/process.h"

namespace verbsd::shim {

struct ReplyMessage {
  abi::Reply header;
  std::array<uint8_t, abi::kMaxBody> body;
  size_t size = 0;
  abi::Descriptors descriptors;  // The caller owns these if the call succeeded.
};

// A connection to the daemon's control socket. It is thread-safe, and runs one call at a time.
class Connection {
 public:
  ~Connection() { Close(); }

  // Returns an errno. If the user can mend the failure, it also prints how. A connection that
  // has been lost may be opened again.
  int Open();

  // Returns once the daemon has released the session's resources, /proc/self/mem included.
  void Close();

  // Returns an errno: the daemon's, or EIO if it is gone. It prints a reason that the daemon gives.
  int Call(abi::Request request, std::span<const uint8_t> body, ReplyMessage& reply, int fd = -1);

  // Whether the connection belongs to a parent process.
  bool inherited() const { return fork_generation_ != fork_generation; }
  // Whether the connection is already known to be unusable.
  bool lost() const { return lost_.load(std::memory_order_relaxed) || inherited(); }
  // Like lost(), but also polls the socket at most every 100 ms. It suits a busy-polling loop.
  bool CheckLost();

  const ucred& daemon() const { return daemon_; }

 private:
  PrivateFd socket_;
  ucred daemon_{};
  Mutex mutex_;
  uint64_t next_serial_ = abi::kFirstSerial;
  unsigned fork_generation_ = fork_generation;
  std::atomic<bool> lost_ = false;
  std::atomic<int64_t> last_check_tenths_ = 0;
};

}  // namespace verbsd::shim
