#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <boost/container/static_vector.hpp>

struct rte_mbuf;
struct rte_mempool;

namespace verbsd::datapath {

inline constexpr size_t kBurst = 64;
using Burst = boost::container::static_vector<rte_mbuf*, kBurst>;

// DPDK's EAL and the mbuf pool. A process has only one, and needs neither root nor huge pages.
class Dpdk {
 public:
  // A buffer holds the longest RoCE frame or, if DPDK owns ports, the kernel's jumbo frames.
  static constexpr uint16_t kFrameRoom = 5120;
  static constexpr uint16_t kJumboFrameRoom = 9216;
  // Each receive or transmit ring of an owned port has this many descriptors.
  static constexpr uint16_t kPortRingSize = 1024;

  struct Options {
    unsigned workers = 1;
    unsigned buffers_per_worker = 0;  // Zero means as many as the links need.
    std::vector<std::string> ports;   // PCI addresses and vdev strings of the ports to own.
  };

  // Throws, with the remedy in the message, if the host or the options are unsuitable.
  explicit Dpdk(const Options& options);
  Dpdk(Dpdk&&) = delete;
  ~Dpdk();

  rte_mempool* pool() const { return pool_; }
  uint16_t frame_room() const { return frame_room_; }
  bool has_huge_pages() const { return has_huge_pages_; }

  // Returns the errors that DPDK has logged since the last call, as " (first; second)", or "".
  static std::string TakeLoggedErrors();

 private:
  uint16_t frame_room_;
  bool has_huge_pages_;
  rte_mempool* pool_;
};

}  // namespace verbsd::datapath
