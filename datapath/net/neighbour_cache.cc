#include "datapath/net/neighbour_cache.h"

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

NeighbourCache::~NeighbourCache() {
  for (auto& [ends, frames] : queued_) Free(frames);
}

const wire::MacAddress* NeighbourCache::Find(const AddressPair& ends) {
  const auto found = resolved_.find(ends);
  if (found == resolved_.end()) return nullptr;
  found->second.used = true;
  return &found->second.mac;
}

bool NeighbourCache::TryQueue(const AddressPair& ends, rte_mbuf* frame, size_t limit) {
  if (!queued_.contains(ends)) {
    if (queued_.size() == kMaxUnresolved) return false;
    requests_.Post(ends);
  }
  std::vector<rte_mbuf*>& frames = queued_[ends];
  if (queued_count_ >= limit || frames.size() == kMaxQueuedPerDestination) return false;
  ++queued_count_;
  frames.push_back(frame);
  return true;
}

std::vector<rte_mbuf*> NeighbourCache::Update(const AddressPair& ends,
                                              const std::optional<wire::MacAddress>& mac) {
  if (mac) {
    resolved_[ends].mac = *mac;
  } else {
    resolved_.erase(ends);
  }
  auto waiting = queued_.extract(ends);
  if (waiting.empty()) return {};
  queued_count_ -= waiting.mapped().size();
  return std::move(waiting.mapped());
}

bool NeighbourCache::TakeUsed(const AddressPair& ends) {
  const auto found = resolved_.find(ends);
  return found != resolved_.end() && std::exchange(found->second.used, false);
}

}  // namespace verbsd::datapath
