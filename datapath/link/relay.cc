#include "datapath/link/relay.h"

#include <absl/strings/str_cat.h>

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

Relay::Relay() {
  static unsigned serial = 0;
  ring_ = CreateRing(absl::StrCat("relay", serial++), kCapacity, "a link's ring");
}

Relay::~Relay() {
  std::array<rte_mbuf*, kCapacity> left;
  Free(Dequeue(ring_, left));
  rte_ring_free(ring_);
}

void Relay::Push(std::span<rte_mbuf*> frames) {
  if (const std::span<rte_mbuf*> rest = Enqueue(ring_, frames); !rest.empty()) {
    lost_ += rest.size();
    Free(rest);
  }
  eventfd_write(wake_.get(), 1);
}

unsigned Relay::size() const { return rte_ring_count(ring_); }

bool Relay::Drain(EthernetQueue& queue, PortCounters& counters) {
  if (lost_ != 0) counters.Add(PortCounter::kDropQueueFull, lost_.exchange(0));
  std::array<rte_mbuf*, kBurst> room;
  const std::span<rte_mbuf*> frames = Dequeue(ring_, room);
  if (!frames.empty()) queue.Transmit(frames);
  return !frames.empty();
}

}  // namespace verbsd::datapath
