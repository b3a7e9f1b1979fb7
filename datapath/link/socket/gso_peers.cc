#include "datapath/link/socket/gso_peers.h"

#include <absl/hash/hash.h>

namespace verbsd::datapath {

bool GsoPeers::SupportsGso(const wire::IpAddress& peer) const {
  const uint64_t hash = absl::HashOf(peer);
  return slots_[hash % kSlots].confirmed == hash + epoch_;
}

bool GsoPeers::ShouldProbe(const wire::IpAddress& peer, Time now) {
  // The interval between probes grows fourfold each time, so the longest is about a minute.
  constexpr uint32_t kMaxUnanswered = 7;
  Slot& slot = slots_[absl::HashOf(peer) % kSlots];
  if (now < slot.next_probe.load()) return false;
  const uint32_t unanswered = slot.unanswered;
  slot.next_probe = now + kFirstRetry * (1U << 2 * unanswered);
  slot.unanswered = std::min(unanswered + 1, kMaxUnanswered);
  return true;
}

// The DREQs name QP 0, so they match no connection, whatever its communication IDs.
std::array<wire::Mad, 2> GsoPeers::ProbeFor(const wire::IpAddress& peer) {
  const uint64_t hash = absl::HashOf(peer);
  return {wire::Mad::Of(~hash, wire::Dreq{}), wire::Mad::Of(hash, wire::Dreq{})};
}

bool GsoPeers::ConsumeProbeReply(const wire::IpAddress& peer, const wire::Mad& mad) {
  if (mad.attribute() != wire::CmAttribute::kDrep) return false;
  const uint64_t hash = absl::HashOf(peer);
  if (mad.transaction != hash) return mad.transaction == ~hash;
  Slot& slot = slots_[hash % kSlots];
  slot.confirmed = hash + epoch_;
  slot.unanswered = 0;
  return true;
}

}  // namespace verbsd::datapath
