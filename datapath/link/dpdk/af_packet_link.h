#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "datapath/eal/dpdk.h"
#include "datapath/link/link.h"

namespace verbsd::datapath {

// DPDK's af_packet driver on an interface that the kernel keeps using. `mtu` is the largest RDMA
// payload that it must carry. Throws, with the remedy, if it cannot be opened.
std::unique_ptr<Link> OpenAfPacketLink(const Dpdk& dpdk, const std::string& netdev, uint32_t mtu,
                                       unsigned workers);

}  // namespace verbsd::datapath
