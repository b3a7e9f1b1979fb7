#pragma once

#include <array>
#include <cstdint>
#include <deque>

#include <absl/container/flat_hash_map.h>

#include "datapath/os/posix.h"
#include "datapath/os/timer_wheel.h"
#include "protocol/bytes.h"
#include "protocol/failure.h"

namespace verbsd::datapath {

// A pipe of fixed-size records, which libibverbs reads as it would the kernel's event files.
// Each record starts with the address of the application's object. Those that find the pipe full
// wait in a backlog, so none is lost.
class EventPipe final : public Timer {
 public:
  EventPipe(size_t record_size, TimerWheel& timers);

  // The application gets the only read end, so the daemon can tell when it has been closed.
  UniqueFd TakeReadEnd() { return std::move(read_end_); }
  int write_end() const { return write_end_.get(); }
  uint64_t inode() const;

  // Returns false if the pipe has no reader.
  bool Post(Bytes record);

  // Removes an object's unread records, which would dangle once it is destroyed. Returns how many.
  uint32_t Withdraw(uint64_t object);

  void OnExpiry(Time now) override;

 private:
  // The backlog retries a full pipe this soon, and writes at most this many records at a time.
  static constexpr Duration kBacklogRetry = std::chrono::milliseconds(2);
  static constexpr int kBacklogBatch = 256;

  using Record = std::array<uint64_t, 2>;

  // Writes at most PIPE_BUF bytes atomically, and grows the pipe if needed. A failure is an errno.
  Failure<int> Write(Bytes records);
  void AddToBacklog(Bytes records);
  uint32_t WithdrawFromPipe(uint64_t object);

  size_t record_size_;
  TimerWheel& timers_;
  UniqueFd read_end_;
  UniqueFd write_end_;
  // Equal records share one entry and a count, so a program that never reads costs memory for each
  // of its objects and not for each event. Entries are written round robin, which keeps the order
  // of events that alternate, such as a port going down and up.
  std::deque<Record> backlog_;
  absl::flat_hash_map<Record, uint32_t> backlog_counts_;
};

}  // namespace verbsd::datapath
