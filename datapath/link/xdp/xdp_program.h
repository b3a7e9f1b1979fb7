#pragma once

#include <cstdint>
#include <vector>

#include "datapath/link/link.h"
#include "datapath/os/posix.h"

namespace verbsd::datapath {

// Steers RoCEv2 for our addresses to AF_XDP sockets, and leaves all else to the kernel. It is
// attached through a descriptor, so it comes off the interface however the daemon ends.
class XdpProgram {
 public:
  // Throws, with the remedy, if it cannot be loaded.
  explicit XdpProgram(uint32_t queues);

  void SetSocket(uint32_t queue, int socket) const;
  void SetAddresses(const std::vector<wire::IpAddress>& addresses);
  void Attach(const Link::Netdev& netdev);

 private:
  UniqueFd sockets_;
  UniqueFd addresses_;
  UniqueFd program_;
  UniqueFd attachment_;
  std::vector<wire::IpAddress> current_;
};

}  // namespace verbsd::datapath
