#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "datapath/memory/process_memory.h"
#include "datapath/memory/staging.h"
#include "datapath/os/event_loop.h"
#include "protocol/counters.h"

namespace verbsd::datapath {

// A worker's only way to a ProcessMemory. The kernel can keep an access waiting without limit, as
// during a fork or for a page that must be read in. Such an access is left to run, and the gate is
// shut until it ends: the client is stalled.
class MemoryGate final : private Timer {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;

    virtual void OnStall() = 0;
    // `moved` is the result of the Read or Write that stalled.
    virtual void OnStallEnd(size_t moved) = 0;
  };

  MemoryGate(UniqueFd descriptor, Owner& owner, Staging& staging, EventLoop& loop,
             DeviceCounters& counters);

  bool is_shut() const { return shut_; }
  // The access that has stalled, if any.
  const std::shared_ptr<BlockingCall>& stalled_call() const { return stalled_call_; }
  // It must not be read or written except through the gate.
  ProcessMemory& process() { return *process_; }

  // The gate must be open for these. Read and Write return how many leading bytes they moved, or
  // nothing if they stall. `out` is in a staging buffer, and `data` is at most Staging::kSize long.
  std::optional<size_t> Read(const ProcessMemory::Range& range, MutableBytes out, bool to_update);
  std::optional<size_t> Write(Bytes data, std::span<const ProcessMemory::Range> ranges,
                              std::span<const size_t> fences);
  // Runs a function that owns what else it uses.
  void Run(std::function<void(ProcessMemory&)> function);
  // Stalls the client with no access under way, so that it tries again later.
  void ShutFor(Duration time);

  // The gate stays shut from now on.
  void Close();

 private:
  std::optional<size_t> Move(MutableBytes data, RenewableBuffer& buffer);
  void ShutDuring(std::shared_ptr<BlockingCall> call);
  void OnExpiry(Time now) override;

  std::shared_ptr<ProcessMemory> process_;
  Owner& owner_;
  Staging& staging_;
  EventLoop& loop_;
  DeviceCounters& counters_;
  bool shut_ = false;
  Time shut_since_{};
  std::shared_ptr<BlockingCall> stalled_call_;
};

}  // namespace verbsd::datapath
