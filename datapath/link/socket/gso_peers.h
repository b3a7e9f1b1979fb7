#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "protocol/time.h"
#include "protocol/wire/cm_mad.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::datapath {

// Records which peers can receive what is sent with UDP GSO. Not all can: a raw socket behind a
// veth gets one unsegmented frame, and a NIC that segments may choose IPv4 identifications other
// than those that the ICRCs were computed for.
//
// So GSO is used only once a peer has answered a probe: two DREQs in one GSO send, for a connection
// that does not exist. Any connection manager answers those, and a reply to the second shows that
// it arrived as its own packet with a valid ICRC. No application data is put at risk.
//
// All workers share one table. Peers in the same slot evict each other, which costs only speed.
class GsoPeers {
 public:
  static constexpr Duration kFirstRetry = std::chrono::milliseconds(4);

  bool SupportsGso(const wire::IpAddress& peer) const;
  // Returns whether to probe the peer now. The interval grows with each unanswered probe.
  bool ShouldProbe(const wire::IpAddress& peer, Time now);
  static std::array<wire::Mad, 2> ProbeFor(const wire::IpAddress& peer);
  // Returns true if the MAD is the reply to a probe, which must not be delivered.
  bool ConsumeProbeReply(const wire::IpAddress& peer, const wire::Mad& mad);
  // Makes every peer answer a new probe, since a peer or the path to it may have changed.
  void InvalidateAll() { epoch_.fetch_add(1, std::memory_order_relaxed); }

 private:
  static constexpr size_t kSlots = 1024;

  struct Slot {
    std::atomic<uint64_t> confirmed;  // The hash of the peer that replied, plus the epoch.
    std::atomic<Time> next_probe;
    std::atomic<uint32_t> unanswered;
  };

  std::atomic<uint64_t> epoch_ = 0;
  std::array<Slot, kSlots> slots_{};
};

}  // namespace verbsd::datapath
