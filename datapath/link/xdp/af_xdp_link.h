#pragma once

#include <memory>

#include "datapath/link/link.h"

namespace verbsd::datapath {

// AF_XDP sockets on every receive queue of an interface that the kernel keeps using. Throws, with
// the remedy, if it cannot be opened.
//
// It does without DPDK's af_xdp driver, which cannot bind all the queues of some NICs, can block
// for a second on an empty ring, and leaves its program attached when the process is killed.
std::unique_ptr<Link> OpenAfXdpLink(const Link::Netdev& netdev, unsigned workers);

}  // namespace verbsd::datapath
