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

// The state that all legs to one host share.
struct RemoteHost {
  PathWindow window{PathWindow::kGrant};  // Its capacity is that host's latest grant.
  int64_t last_epoch = -1;                // The last epoch in which the host sent data.
};

// The resources that a port's legs share and grant: buffers for out-of-order packets, and a count
// of the hosts that are sending. The pool must outlive the legs.
class Pool {
 public:
  static constexpr uint32_t kBuffers = 16384;

  struct Buffer {
    wire::Packet packet;
    std::vector<uint8_t> bytes;
  };
  struct ReturnToPool {
    Pool* pool;
    void operator()(Buffer* buffer) const { pool->free_.emplace_back(buffer); }
  };
  using BufferPtr = std::unique_ptr<Buffer, ReturnToPool>;

  explicit Pool(uint32_t buffers = kBuffers) : capacity_(buffers) {}
  Pool(Pool&&) = delete;

  std::shared_ptr<RemoteHost> HostAt(const wire::IpAddress& host);

  // Returns null if all buffers are in use. They are allocated on demand, and kept.
  BufferPtr Take();
  uint32_t capacity() const { return capacity_; }
  uint32_t in_use() const { return allocated_ - static_cast<uint32_t>(free_.size()); }

  void OnDataFrom(Time now, RemoteHost& peer) {
    if (peer.last_epoch != now.time_since_epoch() / kEpoch) CountSender(now, peer);
  }
  // Returns how many hosts sent data in this epoch or the previous one, and at least 1.
  uint32_t Senders(Time now);

 private:
  static constexpr Duration kEpoch{1 << 23};

  void CountSender(Time now, RemoteHost& peer);
  void AdvanceEpoch(Time now);

  uint32_t capacity_;
  uint32_t allocated_ = 0;
  std::vector<std::unique_ptr<Buffer>> free_;
  absl::flat_hash_map<wire::IpAddress, std::weak_ptr<RemoteHost>> hosts_;
  int64_t epoch_ = 0;
  uint32_t senders_ = 0;
  uint32_t previous_senders_ = 0;
};

}  // namespace verbsd::roce::bulk
