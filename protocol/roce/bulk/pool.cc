#include "protocol/roce/bulk/pool.h"

#include <algorithm>

namespace verbsd::roce::bulk {

std::shared_ptr<RemoteHost> Pool::HostAt(const wire::IpAddress& host) {
  if (auto peer = hosts_[host].lock()) return peer;
  std::shared_ptr<RemoteHost> peer(new RemoteHost, [this, host](RemoteHost* last) {
    hosts_.erase(host);
    delete last;
  });
  hosts_[host] = peer;
  return peer;
}

Pool::BufferPtr Pool::Take() {
  if (free_.empty()) {
    if (allocated_ == capacity_) return nullptr;
    ++allocated_;
    free_.push_back(std::make_unique<Buffer>());
  }
  BufferPtr buffer(free_.back().release(), {this});
  free_.pop_back();
  return buffer;
}

uint32_t Pool::Senders(Time now) {
  AdvanceEpoch(now);
  return std::max({senders_, previous_senders_, 1U});
}

void Pool::CountSender(Time now, RemoteHost& peer) {
  AdvanceEpoch(now);
  peer.last_epoch = epoch_;
  ++senders_;
}

void Pool::AdvanceEpoch(Time now) {
  const int64_t epoch = now.time_since_epoch() / kEpoch;
  if (epoch == epoch_) return;
  previous_senders_ = epoch == epoch_ + 1 ? senders_ : 0;
  senders_ = 0;
  epoch_ = epoch;
}

}  // namespace verbsd::roce::bulk
