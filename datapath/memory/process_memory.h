#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>
#include <span>

#include "datapath/os/posix.h"
#include "protocol/bytes.h"
#include "protocol/counters.h"

namespace verbsd::datapath {

// The system calls that reach another process's memory. Its /proc/PID/mem always works, but copies
// twice, a page at a time. process_vm_readv and process_vm_writev copy once and take many ranges,
// so they are used where they may be. Whatever they fail to move goes through the descriptor, which
// thus decides the outcome of every access.
class ProcessMemory {
 public:
  static constexpr size_t kMaxRanges = 128;

  struct Range {
    uint64_t address;
    size_t size;
  };

  ProcessMemory(UniqueFd descriptor, DeviceCounters& counters)
      : descriptor_(std::move(descriptor)), counters_(counters) {}

  // Allows the calls that name a pid, if the pid and the descriptor reach the same page at `guard`.
  // A pid can come to mean another program, so each such call starts with that page, which no other
  // has. The kernel looks up the address space once, and stops at the first failure.
  void UsePid(pid_t pid, uint64_t guard);

  // Both return how many leading bytes they moved. Write spreads `data` over the ranges. It stores
  // the bytes before each of the ascending offsets in `fences` earlier than those after it.
  size_t Read(uint64_t address, MutableBytes out);
  size_t Write(Bytes data, std::span<const Range> ranges, std::span<const size_t> fences);

 private:
  size_t WriteByPid(Bytes data, std::span<const Range> ranges, std::span<const size_t> fences);
  size_t WithoutGuard(ssize_t moved);

  UniqueFd descriptor_;
  DeviceCounters& counters_;
  pid_t pid_ = 0;  // Zero unless the calls that name it may be used.
  uint64_t guard_ = 0;
};

}  // namespace verbsd::datapath
