#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "protocol/roce/congestion/path_window.h"
#include "protocol/time.h"
#include "protocol/wire/ip_address.h"
#include "protocol/wire/packet.h"

namespace verbsd::roce::bulk {

// What the legs to one host have in common.
struct Peer {
  PathWindow window{PathWindow::kGrant};  // As large as that host has granted.
  int64_t counted_in = -1;                // The last census that it sent data in.
};

// What the legs of one port share, and grants are made from: buffers for packets that are early,
// and a count of the hosts that are sending. It outlives them.
class Pool {
 public:
  static constexpr uint32_t kBuffers = 16384;

  struct Buffer {
    wire::Packet packet;
    std::vector<uint8_t> bytes;
  };
  struct GiveBack {
    Pool* pool;
    void operator()(Buffer* buffer) const { pool->free_.emplace_back(buffer); }
  };
  using Held = std::unique_ptr<Buffer, GiveBack>;

  explicit Pool(uint32_t buffers = kBuffers) : capacity_(buffers) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  std::shared_ptr<Peer> PeerAt(const wire::IpAddress& host);

  // Null if all are in use. Buffers are made when first needed, and kept.
  Held Take();
  uint32_t capacity() const { return capacity_; }
  uint32_t in_use() const { return made_ - static_cast<uint32_t>(free_.size()); }

  void OnDataFrom(Time now, Peer& peer) {
    if (peer.counted_in != now.time_since_epoch() / kCensus) Count(now, peer);
  }
  // The hosts that have sent data lately, and at least one.
  uint32_t Senders(Time now);

 private:
  static constexpr Duration kCensus{1 << 23};

  void Count(Time now, Peer& peer);
  void Turn(Time now);

  uint32_t capacity_;
  uint32_t made_ = 0;
  std::vector<std::unique_ptr<Buffer>> free_;
  absl::flat_hash_map<wire::IpAddress, std::weak_ptr<Peer>> peers_;
  int64_t census_ = 0;
  uint32_t senders_ = 0;
  uint32_t senders_before_ = 0;
};

}  // namespace verbsd::roce::bulk
