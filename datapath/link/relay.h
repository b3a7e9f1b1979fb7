#pragma once

#include <atomic>
#include <span>

#include "datapath/link/ethernet_queue.h"
#include "datapath/os/posix.h"

struct rte_ring;

namespace verbsd::datapath {

// Carries frames from any thread to the one worker that has a transmit queue for them.
class Relay {
 public:
  static constexpr unsigned kCapacity = 1024;

  Relay();
  ~Relay();

  // Takes ownership of the frames. Those that do not fit are dropped, and Drain counts them.
  void Push(std::span<rte_mbuf*> frames);
  void CountLost() { ++lost_; }

  unsigned size() const;
  int wake_fd() const { return wake_.get(); }
  // Transmits a burst on the worker's own queue, and returns whether there was any.
  bool Drain(EthernetQueue& queue, PortCounters& counters);

 private:
  rte_ring* ring_;
  UniqueFd wake_ = MakeEventFd();
  std::atomic<uint64_t> lost_ = 0;
};

// The queue of a worker for which the NIC has none. Other workers send and receive for it.
class RelayQueue final : public EthernetQueue {
 public:
  explicit RelayQueue(Relay& relay) : relay_(relay) {}

  bool Receive() override { return false; }
  void Transmit(std::span<rte_mbuf*> frames) override { relay_.Push(frames); }
  std::vector<int> wake_fds() const override { return {}; }
  uint64_t TakeOverruns() override { return 0; }

 private:
  Relay& relay_;
};

}  // namespace verbsd::datapath
