#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "verbs_shim/abi/socket.h"
#include "verbs_shim/core/files.h"
#include "verbs_shim/core/process.h"

namespace verbsd::shim {

struct Answer {
  abi::Reply reply;
  std::array<uint8_t, abi::kMaxBody> body;
  size_t size = 0;
  abi::Descriptors received;  // The caller's, if the call succeeded.
};

// A connection to the daemon. Threads take turns at it.
class Connection {
 public:
  Connection() = default;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { Close(); }

  // Returns an errno, and tells the user what to do about it.
  int Open();

  // Returns once the daemon has let go of all that the session had, the process's memory included.
  void Close();

  // Returns an errno: the daemon's, or EIO if it is gone.
  int Call(abi::Request request, std::span<const uint8_t> body, Answer& answer, int fd = -1);

  bool inherited() const { return generation_ != generation; }
  // Known to be of no more use.
  bool lost() const { return lost_.load(std::memory_order_relaxed) || inherited(); }
  // The same, and looks at the socket if it has not lately. Cheap enough for a polling loop.
  bool CheckLost();

 private:
  PrivateFd socket_;
  Mutex mutex_;
  uint64_t last_serial_ = 0;
  unsigned generation_ = generation;
  std::atomic<bool> lost_ = false;
  std::atomic<int64_t> checked_at_ = 0;
};

}  // namespace verbsd::shim
