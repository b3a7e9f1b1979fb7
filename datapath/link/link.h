#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "datapath/dpdk.h"

namespace verbsd::datapath {

// One worker's way to send and receive Ethernet frames.
class LinkQueue {
 public:
  virtual ~LinkQueue() = default;

  // Returns how many frames it put in `out`.
  virtual size_t Receive(std::span<rte_mbuf*> out) = 0;
  // Takes ownership of the first frames, and returns how many.
  virtual size_t Transmit(std::span<rte_mbuf*> frames) = 0;
  // Called before a sleep. True if frames may still be waiting to leave, so it must be a short one.
  virtual bool FinishTransmit() = 0;

  // Signals an edge whenever a frame arrives.
  virtual int wake_fd() const = 0;
  // Frames lost to a full receive ring since the last call.
  virtual uint64_t TakeOverruns() = 0;
};

// A way to the wire, with a queue for each worker.
class Link {
 public:
  virtual ~Link() = default;

  virtual LinkQueue& queue(size_t worker) = 0;
};

}  // namespace verbsd::datapath
