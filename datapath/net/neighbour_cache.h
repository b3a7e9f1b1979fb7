#pragma once

#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "datapath/link/link.h"
#include "datapath/os/message_queue.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

// A worker's cache of the next hop's MAC address for each destination, from each source. The
// control thread fills it from the kernel's tables. Frames are queued meanwhile, so that a first
// datagram is not lost.
class NeighbourCache {
 public:
  // The control thread is sent each destination that frames have begun to wait for.
  using Requests = MessageQueue<AddressPair>;

  explicit NeighbourCache(Requests& requests) : requests_(requests) {}
  NeighbourCache(NeighbourCache&&) = delete;
  ~NeighbourCache();

  // Returns null if the destination is unresolved.
  const wire::MacAddress* Find(const AddressPair& ends);
  // Queues the frame and has its destination resolved. Returns false, and the caller keeps the
  // frame, if `limit` frames are queued in all, or too many for it, or too many are unresolved.
  bool TryQueue(const AddressPair& ends, rte_mbuf* frame, size_t limit);

  // Sets a destination's address, or forgets it if `mac` is empty. Returns its queued frames.
  std::vector<rte_mbuf*> Update(const AddressPair& ends,
                                const std::optional<wire::MacAddress>& mac);
  // Returns whether anything was sent to the destination since the last call.
  bool TakeUsed(const AddressPair& ends);

 private:
  static constexpr size_t kMaxUnresolved = 4096;
  static constexpr size_t kMaxQueuedPerDestination = 512;

  struct Entry {
    wire::MacAddress mac;
    bool used = true;
  };

  absl::flat_hash_map<AddressPair, Entry> resolved_;
  absl::flat_hash_map<AddressPair, std::vector<rte_mbuf*>> queued_;
  size_t queued_count_ = 0;
  Requests& requests_;
};

}  // namespace verbsd::datapath
