#pragma once

#include <cstddef>
#include <cstdint>

#include "datapath/posix.h"
#include "protocol/wire/bytes.h"

namespace verbsd::datapath {

// A pipe of fixed-size records, which libibverbs reads as it would the kernel's event files.
// Each record starts with the address of the application's object.
class EventPipe {
 public:
  explicit EventPipe(size_t record_size);

  // For the application. The daemon keeps no reader, so it can tell when the last has gone.
  UniqueFd TakeReadEnd() { return std::move(read_end_); }
  int write_end() const { return write_end_.get(); }
  uint64_t inode() const;
  size_t unread() const;  // In bytes.

  // Does not wait for room. False if the pipe is full or has no reader.
  bool Post(Bytes records);

  // Takes back an object's unread records, which would dangle once it is destroyed. Returns how
  // many there were.
  uint32_t Withdraw(uint64_t object);

 private:
  size_t record_size_;
  UniqueFd read_end_;
  UniqueFd write_end_;
};

}  // namespace verbsd::datapath
