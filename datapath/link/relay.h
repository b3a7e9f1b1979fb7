#pragma once

#include <atomic>
#include <span>

#include "datapath/link/link.h"
#include "datapath/os/posix.h"

struct rte_ring;

namespace verbsd::datapath {

// Brings frames from any thread to the one worker that can transmit them.
class Relay {
 public:
  static constexpr unsigned kCapacity = 1024;

  Relay();
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  // Takes ownership. What does not fit is counted by the worker.
  void Push(std::span<rte_mbuf*> frames);
  void CountLost() { ++lost_; }

  unsigned size() const;
  int wake_fd() const { return wake_.get(); }
  // Transmits a burst on the worker's own queue. False if there was none.
  bool Drain(LinkQueue& queue, PortCounters& counters);

 private:
  rte_ring* ring_;
  UniqueFd wake_ = MakeEventFd();
  std::atomic<uint64_t> lost_ = 0;
};

// For a worker that the NIC has no queue for. Its packets reach it through the other workers.
class RelayQueue final : public LinkQueue {
 public:
  RelayQueue(Kind kind, Relay& relay) : LinkQueue(kind), relay_(relay) {}

  bool Receive() override { return false; }
  void Transmit(std::span<rte_mbuf*> frames) override { relay_.Push(frames); }
  std::vector<int> wake_fds() const override { return {}; }
  uint64_t TakeOverruns() override { return 0; }

 private:
  Relay& relay_;
};

}  // namespace verbsd::datapath
