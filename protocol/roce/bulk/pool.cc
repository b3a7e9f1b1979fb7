#include "protocol/roce/bulk/pool.h"

#include <algorithm>

namespace verbsd::roce::bulk {

std::shared_ptr<Peer> Pool::PeerAt(const wire::IpAddress& host) {
  if (auto peer = peers_[host].lock()) return peer;
  std::shared_ptr<Peer> peer(new Peer, [this, host](Peer* last) {
    peers_.erase(host);
    delete last;
  });
  peers_[host] = peer;
  return peer;
}

Pool::Held Pool::Take() {
  if (free_.empty()) {
    if (made_ == capacity_) return nullptr;
    ++made_;
    free_.push_back(std::make_unique<Buffer>());
  }
  Held buffer(free_.back().release(), {this});
  free_.pop_back();
  return buffer;
}

uint32_t Pool::Senders(Time now) {
  Turn(now);
  return std::max({senders_, senders_before_, 1U});
}

void Pool::Count(Time now, Peer& peer) {
  Turn(now);
  peer.counted_in = census_;
  ++senders_;
}

void Pool::Turn(Time now) {
  const int64_t census = now.time_since_epoch() / kCensus;
  if (census == census_) return;
  senders_before_ = census == census_ + 1 ? senders_ : 0;
  senders_ = 0;
  census_ = census;
}

}  // namespace verbsd::roce::bulk
