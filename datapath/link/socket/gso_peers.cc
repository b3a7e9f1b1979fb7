#include "datapath/link/socket/gso_peers.h"

#include <algorithm>

#include <absl/hash/hash.h>

namespace verbsd::datapath {
namespace {

// With the wait growing fourfold, the longest is about a minute.
constexpr uint32_t kMaxIgnored = 7;

uint64_t Fingerprint(const wire::IpAddress& peer) { return absl::Hash<wire::IpAddress>{}(peer); }

}  // namespace

bool GsoPeers::TakesBursts(const wire::IpAddress& peer) const {
  const uint64_t print = Fingerprint(peer);
  return slots_[print % kSlots].proof == print + epoch_;
}

bool GsoPeers::ShouldProbe(const wire::IpAddress& peer, Time now) {
  Slot& slot = slots_[Fingerprint(peer) % kSlots];
  if (now < slot.next_probe.load()) return false;
  const uint32_t ignored = slot.ignored;
  slot.next_probe = now + kFirstRetry * (1U << 2 * ignored);
  slot.ignored = std::min(ignored + 1, kMaxIgnored);
  return true;
}

// No connection has QP 0, whatever its communication IDs.
std::array<wire::Mad, 2> GsoPeers::ProbeFor(const wire::IpAddress& peer) {
  const uint64_t print = Fingerprint(peer);
  return {wire::Mad::Of(~print, wire::Dreq{}), wire::Mad::Of(print, wire::Dreq{})};
}

bool GsoPeers::TakeAnswer(const wire::IpAddress& peer, const wire::Mad& mad) {
  if (mad.attribute() != wire::CmAttribute::kDrep) return false;
  const uint64_t print = Fingerprint(peer);
  if (mad.transaction != print) return mad.transaction == ~print;
  Slot& slot = slots_[print % kSlots];
  slot.proof = print + epoch_;
  slot.ignored = 0;
  return true;
}

}  // namespace verbsd::datapath
