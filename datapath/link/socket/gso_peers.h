#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "protocol/time.h"
#include "protocol/wire/cm_mad.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::datapath {

// Which peers can take a UDP GSO burst. Not all can: a raw socket at the far end of a veth gets it
// as one frame, and a NIC that does the cutting may number the pieces otherwise than the ICRCs say.
//
// So a peer gets bursts only once it has answered a probe: a burst of two DREQs for a connection
// that does not exist. Any connection manager answers those, and an answer to the second shows that
// it was cut out whole and numbered right. No data is ever staked on the guess.
//
// All workers share one. Peers with the same slot evict each other, which costs only speed.
class GsoPeers {
 public:
  static constexpr Duration kFirstRetry = std::chrono::milliseconds(4);

  bool TakesBursts(const wire::IpAddress& peer) const;
  // True if it is time to probe a peer. Each probe that it ignores puts the next off for longer.
  bool ShouldProbe(const wire::IpAddress& peer, Time now);
  static std::array<wire::Mad, 2> ProbeFor(const wire::IpAddress& peer);
  // True if the MAD answers a probe, and so is of no interest to anyone else.
  bool TakeAnswer(const wire::IpAddress& peer, const wire::Mad& mad);
  // A peer or its path may have changed, so all must answer again.
  void Doubt() { epoch_.fetch_add(1, std::memory_order_relaxed); }

 private:
  static constexpr size_t kSlots = 1024;

  struct Slot {
    std::atomic<uint64_t> proof;  // The fingerprint of the peer that answered, plus the epoch.
    std::atomic<Time> next_probe;
    std::atomic<uint32_t> ignored;
  };

  std::atomic<uint64_t> epoch_ = 0;
  std::array<Slot, kSlots> slots_{};
};

}  // namespace verbsd::datapath
