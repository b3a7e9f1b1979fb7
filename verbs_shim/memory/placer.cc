#include "verbs_shim/memory/placer.h"

#include <sys/syscall.h>
#include <sys/uio.h>

namespace verbsd::shim {
namespace {

constexpr size_t kBytesInArena =
    offsetof(abi::ContextArea, payloads) + offsetof(abi::PayloadRing, bytes);

bool IsIn(const abi::PayloadRing::Entry& entry, abi::PageRange pages) {
  return !pages.Intersection({entry.address, entry.address + entry.size}).empty();
}

}  // namespace

void Placer::PlaceWaiting(abi::PageRange lost) {
  // A signal handler that cleans up must not wait for the call that it interrupted.
  [[gnu::tls_model("initial-exec")]] static constinit thread_local bool placing = false;
  if (std::exchange(placing, true)) return;
  const int saved_errno = errno;
  lock_.lock();
  uint32_t amendments = ring_->amendments.load();
  const uint32_t helped = ring_->placed_by_worker.load();
  const uint32_t end = ring_->producer.load();
  uint32_t first = placed_.load(std::memory_order_relaxed);
  if (helped - first <= end - first) first = helped;
  // The exchange stores nothing new. It orders the copies before the check, and reloads the count.
  do {
    for (uint32_t next = first; next != end;) next += PlaceAdjacent(next, end, lost);
  } while (!ring_->amendments.compare_exchange_strong(amendments, amendments));

  ring_->consumer.store(end);
  while (ring_->worker_is_placing.load() != 0 && !connection_.CheckLost()) sched_yield();
  placed_.store(end, std::memory_order_release);
  lock_.unlock();
  errno = saved_errno;
  placing = false;
}

// Places entries whose payloads lie side by side in the ring. Returns how many it has dealt with.
uint32_t Placer::PlaceAdjacent(uint32_t first, uint32_t end, abi::PageRange lost) {
  std::array<iovec, 128> buffers;
  uint32_t count = 0;
  for (uint32_t offset = At(first).offset; count < std::min<size_t>(end - first, buffers.size());) {
    const Entry& entry = At(first + count);
    if (entry.offset != offset || IsIn(entry, lost)) break;
    buffers[count++] = {reinterpret_cast<void*>(entry.address), entry.size};
    offset += entry.size;
  }
  long copied = RawSyscall(SYS_preadv, arena_.get(), reinterpret_cast<long>(buffers.data()), count,
                           kBytesInArena + At(first).offset, 0);
  uint32_t placed = 0;
  for (; placed < count && copied >= At(first + placed).size; ++placed) {
    copied -= At(first + placed).size;
  }
  if (placed != 0) return placed;

  // As on hardware, an MR stays writable if its pages are protected after it is registered.
  const Entry& entry = At(first);
  if (count == 0 || RawSyscall(SYS_pwrite64, MemoryDescriptor(),
                               reinterpret_cast<long>(&ring_->bytes[entry.offset]), entry.size,
                               entry.address) != entry.size) {
    Fail(entry);
  }
  return 1;
}

// The completion is in a CQ's mapping, which is not known here, so it is reached through the file.
void Placer::Fail(const Entry& entry) {
  abi::CompletionEntry completion{};
  const auto access = [&](long call) {
    return RawSyscall(call, arena_.get(), reinterpret_cast<long>(&completion), sizeof completion,
                      entry.completion) > 0;
  };
  if (entry.completion == abi::PayloadRing::kNoCompletion || !access(SYS_pread64) ||
      completion.opcode != IBV_WC_RECV) {
    return;
  }
  completion.status = IBV_WC_LOC_PROT_ERR;
  access(SYS_pwrite64);
  ReplyMessage reply;
  connection_.Call({.call = abi::Call::kPlacementFailed, .argument = completion.qp_num}, {}, reply);
}

}  // namespace verbsd::shim
