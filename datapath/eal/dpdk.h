#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <boost/container/static_vector.hpp>

struct rte_mbuf;
struct rte_mempool;

namespace verbsd::datapath {

inline constexpr size_t kBurst = 64;
using Burst = boost::container::static_vector<rte_mbuf*, kBurst>;

// DPDK's environment and the packet buffers. It needs neither root nor huge pages. One per process.
class Dpdk {
 public:
  // The longest frame that a buffer holds: RoCE's, or with ports to own, the kernel's jumbo frames.
  static constexpr uint16_t kFrameRoom = 5120;
  static constexpr uint16_t kJumboFrameRoom = 9216;
  // The buffers in each receive or transmit ring of such a port.
  static constexpr uint16_t kPortRing = 1024;

  struct Options {
    unsigned workers = 1;
    unsigned buffers_per_worker = 0;  // Zero is as many as the links need.
    std::vector<std::string> ports;   // Those that it will own: PCI addresses and vdev strings.
  };

  // Throws, with the remedy, if the host or the options will not do.
  explicit Dpdk(const Options& options);
  Dpdk(const Dpdk&) = delete;
  Dpdk& operator=(const Dpdk&) = delete;
  ~Dpdk();

  rte_mempool* pool() const { return pool_; }
  uint16_t frame_room() const { return frame_room_; }
  bool has_huge_pages() const { return has_huge_pages_; }

  // The errors that DPDK has logged since the last call, as " (first; second)", or nothing.
  static std::string TakeComplaints();

 private:
  uint16_t frame_room_;
  bool has_huge_pages_;
  rte_mempool* pool_;
};

}  // namespace verbsd::datapath
