#include "datapath/memory/memory_gate.h"

#include <algorithm>

#include "protocol/assert.h"

namespace verbsd::datapath {

using Access = ProcessMemory::Access;

MemoryGate::MemoryGate(UniqueFd descriptor, Owner& owner, Staging& staging, EventLoop& loop,
                       DeviceCounters& counters)
    : process_(std::make_shared<ProcessMemory>(std::move(descriptor))),
      owner_(owner),
      staging_(staging),
      loop_(loop),
      counters_(counters) {}

// The kernel will yet use the buffer of an access that has stalled. If the worker did too, one
// client's data could reach another. The caller may still read it, until this burst ends.
[[gnu::always_inline]] inline std::optional<size_t> MemoryGate::Move(MutableBytes data,
                                                                     RenewableBuffer& buffer) {
  VERBSD_ASSERT(!shut_);
  Access& access = *staging_.access;
  access.process = process_.get();
  access.data = data;
  if (staging_.carriers.Call(staging_.access)) {
    counters_.Add(DeviceCounter::kMemoryCalls, process_->TakeCallCount());
    return access.moved;
  }
  access.kept = {process_, buffer.Renew()};
  ShutDuring(std::exchange(staging_.access, std::make_shared<Access>()));
  return std::nullopt;
}

std::optional<size_t> MemoryGate::Read(const ProcessMemory::Range& range, MutableBytes out,
                                       bool to_update) {
  Access& access = *staging_.access;
  access.kind = to_update ? Access::Kind::kReadToUpdate : Access::Kind::kRead;
  access.ranges.assign(1, range);
  return Move(out, *staging_.BufferOf(out.data()));
}

std::optional<size_t> MemoryGate::Write(Bytes data, std::span<const ProcessMemory::Range> ranges,
                                        std::span<const size_t> fences) {
  if (data.empty()) return 0;
  Access& access = *staging_.access;
  access.kind = Access::Kind::kWrite;
  access.ranges.assign(ranges.begin(), ranges.end());
  access.fences.assign(fences.begin(), fences.end());
  if (RenewableBuffer* buffer = staging_.BufferOf(data.data())) {
    return Move({const_cast<uint8_t*>(data.data()), data.size()}, *buffer);
  }
  const MutableBytes copy = staging_.spill.bytes().first(data.size());
  std::ranges::copy(data, copy.begin());
  return Move(copy, staging_.spill);
}

void MemoryGate::Run(std::function<void(ProcessMemory&)> function) {
  VERBSD_ASSERT(!shut_);
  const auto call = MakeBlockingCall(
      [process = process_, function = std::move(function)] { function(*process); });
  if (!staging_.carriers.Call(call)) ShutDuring(call);
}

void MemoryGate::ShutDuring(std::shared_ptr<BlockingCall> call) {
  counters_.Add(DeviceCounter::kMemoryStalls);
  stalled_call_ = std::move(call);
  ShutFor(StallDetector::kPatience / 8);
}

void MemoryGate::ShutFor(Duration time) {
  shut_ = true;
  shut_since_ = Now();
  loop_.timers().ArmBy(*this, shut_since_ + time);
  owner_.OnStall();
}

void MemoryGate::Close() {
  shut_ = true;
  unlink();
  owner_.OnStall();
}

// The stalled thread cannot wake a worker that may be gone by then, so the worker looks, less often
// the longer the stall has lasted.
void MemoryGate::OnExpiry(Time now) {
  if (stalled_call_ && stalled_call_->is_running()) {
    constexpr Duration kLongestWait = std::chrono::milliseconds(10);
    return loop_.timers().ArmBy(*this, now + std::min((now - shut_since_) / 8, kLongestWait));
  }
  const auto access = std::dynamic_pointer_cast<Access>(std::exchange(stalled_call_, nullptr));
  counters_.Add(DeviceCounter::kMemoryCalls, process_->TakeCallCount());
  shut_ = false;
  owner_.OnStallEnd(access ? access->moved : 0);
}

}  // namespace verbsd::datapath
