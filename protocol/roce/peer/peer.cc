#include "protocol/roce/peer/peer.h"

#include <algorithm>

namespace verbsd::roce {

std::shared_ptr<Peer> PeerTable::At(const wire::IpAddress& host, uint32_t window,
                                    std::optional<uint32_t> faulty_user) {
  // Unused records are swept whenever the table has doubled, which amortises the cost.
  if (peers_.size() >= sweep_at_) {
    absl::erase_if(peers_, [](const auto& entry) { return entry.second.use_count() == 1; });
    sweep_at_ = std::max(2 * peers_.size(), kMinSweep);
  }
  std::shared_ptr<Peer>& peer = peers_[{host, faulty_user}];
  if (peer == nullptr) {
    peer = std::make_shared<Peer>(census_, window, workers_);
  } else if (peer.use_count() == 1) {
    peer->is_silent = false;
  }
  return peer;
}

bool PeerTable::ConsumeProbeReply(const wire::IpAddress& host, const wire::Mad& mad) {
  if (!GsoProof::IsReply(host, mad)) return false;
  if (const auto found = peers_.find({host, std::nullopt}); found != peers_.end()) {
    found->second->gso.OnReply(host, mad);
  }
  return true;
}

}  // namespace verbsd::roce
