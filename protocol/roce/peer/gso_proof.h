#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "protocol/time.h"
#include "protocol/wire/cm_mad.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::roce {

// Records whether a peer can receive what is sent with UDP GSO. Not all can: a raw socket behind a
// veth gets one unsegmented frame, and a NIC that segments may choose IPv4 identifications other
// than those that the ICRCs were computed for.
//
// So GSO is used only once the peer has answered a probe: two DREQs in one GSO send, for a
// connection that does not exist. Any connection manager answers those, and a reply to the second
// shows that it arrived as its own packet with a valid ICRC. No application data is put at risk.
//
// Any thread may call any method.
class GsoProof {
 public:
  static constexpr Duration kFirstRetry = std::chrono::milliseconds(4);

  static std::array<wire::Mad, 2> ProbeFor(const wire::IpAddress& peer);
  // Returns whether the MAD is the peer's reply to either half of a probe.
  static bool IsReply(const wire::IpAddress& peer, const wire::Mad& mad);

  bool holds() const { return holds_.load(std::memory_order_relaxed); }
  // Returns whether to probe the peer now. The interval grows with each unanswered probe.
  bool ShouldProbe(Time now);
  void OnReply(const wire::IpAddress& peer, const wire::Mad& reply);
  // Makes the peer answer a new probe, since it or the path to it may have changed.
  void Withdraw() { holds_.store(false, std::memory_order_relaxed); }

 private:
  std::atomic<bool> holds_ = false;
  std::atomic<uint32_t> unanswered_ = 0;
  std::atomic<Time> next_probe_{};
};

}  // namespace verbsd::roce
