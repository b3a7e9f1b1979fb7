#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "protocol/roce/peer/census.h"
#include "protocol/roce/peer/gso_proof.h"
#include "protocol/roce/peer/shared_window.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::roce {

// All that a port's RC QPs know of one remote host. The QPs of every worker share the record.
struct Peer : std::enable_shared_from_this<Peer> {
  Peer(Census& of_port, uint32_t packets, size_t workers)
      : window(packets, workers), census(of_port), buffers_held(workers) {}

  // Sending to the host.
  SharedWindow window;  // Its capacity is the host's grant, if it has lately made one.
  GsoProof gso;
  // A QP has waited in vain for SilenceTime, and none has been answered since. The host may be
  // gone.
  std::atomic<bool> is_silent = false;

  // Receiving from it, on bulk legs.
  Census& census;
  Census::Mark census_mark = -1;
  std::vector<uint32_t> buffers_held;  // Its out-of-order packets, in the pool of each worker.
};

// A port's peers. One thread at a time may use the table. A record outlives its last QP for a
// while, so that a program which connects again does not have to prove GSO again.
class PeerTable {
 public:
  explicit PeerTable(size_t workers) : workers_(workers) {}

  // `window` is the packets in flight that the host is assumed to have room for.
  // The QPs of a `faulty_user` have records of their own, so that their injected faults neither
  // fill the window of others nor make the host look silent to them.
  std::shared_ptr<Peer> At(const wire::IpAddress& host, uint32_t window,
                           std::optional<uint32_t> faulty_user = {});
  // Returns true if the MAD is the reply to a GSO probe, which is of no use to anything else.
  bool ConsumeProbeReply(const wire::IpAddress& host, const wire::Mad& mad);
  size_t size() const { return peers_.size(); }

 private:
  static constexpr size_t kMinSweep = 256;

  size_t workers_;
  Census census_;
  absl::flat_hash_map<std::pair<wire::IpAddress, std::optional<uint32_t>>, std::shared_ptr<Peer>>
      peers_;
  size_t sweep_at_ = kMinSweep;
};

}  // namespace verbsd::roce
