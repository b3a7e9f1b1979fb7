#include "protocol/roce/peer/gso_proof.h"

#include <algorithm>

#include <absl/hash/hash.h>

namespace verbsd::roce {

// The DREQs name QP 0, so they match no connection, whatever its communication IDs.
std::array<wire::Mad, 2> GsoProof::ProbeFor(const wire::IpAddress& peer) {
  const uint64_t hash = absl::HashOf(peer);
  return {wire::Mad::Of(~hash, wire::Dreq{}), wire::Mad::Of(hash, wire::Dreq{})};
}

bool GsoProof::IsReply(const wire::IpAddress& peer, const wire::Mad& mad) {
  const uint64_t hash = absl::HashOf(peer);
  return mad.attribute() == wire::CmAttribute::kDrep &&
         (mad.transaction == hash || mad.transaction == ~hash);
}

bool GsoProof::ShouldProbe(Time now) {
  // The interval between probes grows fourfold each time, so the longest is about a minute.
  constexpr uint32_t kMaxUnanswered = 7;
  if (now < next_probe_.load()) return false;
  const uint32_t unanswered = unanswered_;
  next_probe_ = now + kFirstRetry * (1U << 2 * unanswered);
  unanswered_ = std::min(unanswered + 1, kMaxUnanswered);
  return true;
}

void GsoProof::OnReply(const wire::IpAddress& peer, const wire::Mad& reply) {
  if (reply.transaction != absl::HashOf(peer)) return;
  holds_ = true;
  unanswered_ = 0;
}

}  // namespace verbsd::roce
