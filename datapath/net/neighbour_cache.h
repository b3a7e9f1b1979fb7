#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "datapath/eal/dpdk.h"
#include "datapath/os/message_queue.h"
#include "protocol/wire/ethernet.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::datapath {

// A worker's copy of the MAC address to use for each destination. The control thread fills it from
// the kernel's tables. Frames wait here meanwhile, so that a first datagram is not lost.
class NeighbourCache {
 public:
  // The control thread is sent each destination that frames have begun to wait for.
  using Requests = MessageQueue<wire::IpAddress>;

  explicit NeighbourCache(Requests& requests) : requests_(requests) {}
  NeighbourCache(const NeighbourCache&) = delete;
  NeighbourCache& operator=(const NeighbourCache&) = delete;
  ~NeighbourCache();

  // Null if it is not known.
  const wire::MacAddress* Find(const wire::IpAddress& destination);
  // Takes the frame and asks about its destination, unless too many of either are waiting. At most
  // `share` frames wait in all.
  bool Park(const wire::IpAddress& destination, rte_mbuf* frame, size_t share);

  // Sets a destination's address, or with none forgets it. Returns the frames that were waiting.
  std::vector<rte_mbuf*> Update(const wire::IpAddress& destination,
                                const std::optional<wire::MacAddress>& mac);
  // Whether anything was sent there since the last call.
  bool TakeUsed(const wire::IpAddress& destination);

 private:
  static constexpr size_t kMaxUnanswered = 4096;
  static constexpr size_t kMaxParkedForOne = 512;

  struct Entry {
    wire::MacAddress mac;
    bool used = true;
  };

  absl::flat_hash_map<wire::IpAddress, Entry> known_;
  absl::flat_hash_map<wire::IpAddress, std::vector<rte_mbuf*>> parked_;
  size_t parked_count_ = 0;
  Requests& requests_;
};

}  // namespace verbsd::datapath
