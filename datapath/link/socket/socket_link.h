#pragma once

#include <memory>

#include "datapath/link/link.h"

namespace verbsd::datapath {

// RoCEv2 through the kernel's own UDP, with GSO and GRO. It needs no privilege.
std::unique_ptr<Link> OpenSocketLink(const Link::Netdev& netdev, unsigned workers);

}  // namespace verbsd::datapath
