#pragma once

#include <climits>
#include <cstdint>

#include "datapath/os/posix.h"
#include "datapath/os/timer_wheel.h"
#include "datapath/queues/event_backlog.h"
#include "datapath/queues/pipe_end.h"
#include "protocol/bytes.h"
#include "protocol/failure.h"

namespace verbsd::datapath {

// A pipe of fixed-size records, which libibverbs reads as it would the kernel's event files.
// Each record starts with the address of the application's object. Those that find the pipe full
// or stalled wait in a backlog, so none is lost.
class EventPipe final : public Timer {
 public:
  EventPipe(size_t record_size, TimerWheel& timers, Carriers& carriers);

  // The application gets the only read end, so the daemon can tell when it has been closed.
  UniqueFd TakeReadEnd() { return std::move(read_end_); }
  int write_end() const { return write_end_.fd(); }
  uint64_t inode() const;
  bool has_late_record() const { return write_end_.has_late_bytes(); }

  // Returns false if the pipe has no reader.
  bool Post(Bytes record);

  // Removes an object's unread records, which would dangle once it is destroyed. Returns how many.
  // If the pipe is stalled, it removes none and refuses with abi::kAskAgain.
  uint32_t Withdraw(uint64_t object);

  void OnExpiry(Time now) override;

 private:
  // A record can be withdrawn from a pipe only by reading all of it. So a withdrawal moves all but
  // this many bytes to the backlog, and the backlog never fills the pipe further. Then the cost of
  // destroying an object does not grow with the number of unread events.
  static constexpr size_t kWindow = PIPE_BUF;
  // The backlog looks at the pipe again after one of these, as the program is reading or not.
  static constexpr Duration kRetryWhileRead = std::chrono::microseconds(100);
  static constexpr Duration kRetryWhileUnread = std::chrono::milliseconds(2);

  // Tops the pipe up to the window from the backlog. Returns false if it had no room.
  bool Refill();
  // Writes records that are older than the backlog's. Those beyond the window go to its front.
  void PutBack(Bytes records);

  size_t record_size_;
  TimerWheel& timers_;
  UniqueFd read_end_;
  PipeEnd write_end_;
  EventBacklog backlog_;
};

}  // namespace verbsd::datapath
