#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>

#include <absl/container/flat_hash_map.h>

#include "datapath/os/posix.h"
#include "datapath/os/timer_wheel.h"
#include "protocol/bytes.h"

namespace verbsd::datapath {

// A pipe of fixed-size records, which libibverbs reads as it would the kernel's event files.
// Each record starts with the address of the application's object. Those that find the pipe full
// wait in a backlog, so none is lost.
class EventPipe final : public Timer {
 public:
  EventPipe(size_t record_size, TimerWheel& timers);

  // For the application. The daemon keeps no reader, so it can tell when the last has gone.
  UniqueFd TakeReadEnd() { return std::move(read_end_); }
  int write_end() const { return write_end_.get(); }
  uint64_t inode() const;

  // False if the pipe has no reader.
  bool Post(Bytes record);

  // Takes back an object's unread records, which would dangle once it is destroyed. Returns how
  // many there were.
  uint32_t Withdraw(uint64_t object);

  void OnExpiry(Time now) override;

 private:
  using Record = std::array<uint64_t, 2>;

  // Writes all of at most PIPE_BUF bytes, or none. Returns an errno.
  int Write(Bytes records);
  void AddToBacklog(Bytes records);
  uint32_t WithdrawFromPipe(uint64_t object);

  size_t record_size_;
  TimerWheel& timers_;
  UniqueFd read_end_;
  UniqueFd write_end_;
  // A record stands in the backlog once, with a count, so a program that never reads costs memory
  // for each of its objects and not for each event. Records take turns, which keeps the order of
  // those that alternate, as a port's going down and up do.
  std::deque<Record> backlog_;
  absl::flat_hash_map<Record, uint32_t> backlog_counts_;
};

}  // namespace verbsd::datapath
