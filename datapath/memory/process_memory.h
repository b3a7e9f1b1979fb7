#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <boost/container/static_vector.hpp>

#include "datapath/memory/page_filters.h"
#include "datapath/os/posix.h"
#include "datapath/os/thread_pool.h"
#include "protocol/bytes.h"

namespace verbsd::datapath {

// The system calls that reach another process's memory. Its /proc/PID/mem always works, but copies
// twice, a page at a time. process_vm_readv and process_vm_writev copy once and take many ranges,
// so they are used where they may be. Whatever they fail to move goes through the descriptor, which
// thus decides the outcome of every access. Any of them can block, so see MemoryGate.
class ProcessMemory {
 public:
  static constexpr size_t kMaxRanges = 128;

  struct Range {
    uint64_t address;
    size_t size;
    bool on_demand = false;  // The pages' current protection limits the access.
  };

  // One read or write, with its arguments and its result.
  struct Access final : BlockingCall {
    enum class Kind : uint8_t { kRead, kReadToUpdate, kWrite };

    void Run() override;

    ProcessMemory* process = nullptr;
    Kind kind = Kind::kRead;
    MutableBytes data;
    boost::container::static_vector<Range, kMaxRanges> ranges;  // A read has one.
    // A write stores the bytes before each of these ascending offsets earlier than those after it.
    boost::container::static_vector<size_t, 2 * kMaxRanges> fences;
    size_t moved = 0;                           // How many leading bytes of `data` were moved.
    std::array<std::shared_ptr<void>, 2> kept;  // These own `process` and `data` during a stall.
  };

  explicit ProcessMemory(UniqueFd descriptor) : descriptor_(std::move(descriptor)) {}

  // Returns the filter for on-demand MRs. `memory_map` is the process's /proc/self/maps.
  const verbs::PageFilter& UseProtection(UniqueFd memory_map) {
    return protection_ ? *protection_ : protection_.emplace(std::move(memory_map));
  }
  bool IsProtection(const verbs::PageFilter* filter) const {
    return protection_ && filter == &*protection_;
  }

  // Allows the calls that name a pid, if the pid and the descriptor reach the same page at `guard`.
  // A pid can come to mean another program, so each such call starts with that page, which no other
  // has. The kernel looks up the address space once, and stops at the first failure.
  void UsePid(pid_t pid, uint64_t guard);

  // Returns how many reads and writes have been made since it was last called.
  uint32_t TakeCallCount() { return std::exchange(calls_, 0); }

 private:
  size_t Read(uint64_t address, MutableBytes out);
  size_t Write(Bytes data, std::span<const Range> ranges, std::span<const size_t> fences);
  size_t WriteByPid(Bytes data, std::span<const Range> ranges, std::span<const size_t> fences);
  size_t WithoutGuard(ssize_t moved);

  UniqueFd descriptor_;
  std::optional<PageProtection> protection_;
  uint32_t calls_ = 0;
  pid_t pid_ = 0;  // Zero unless the calls that name it may be used.
  uint64_t guard_ = 0;
};

}  // namespace verbsd::datapath
