#pragma once

#include "datapath/link/socket/udp_socket.h"
#include "datapath/os/posix.h"
#include "protocol/wire/ip_address.h"

// These sockets carry no traffic, and are opened only for their effect on the kernel's stack.
namespace verbsd::daemon {

// The kernel sees every frame that a raw link does, and would answer "port unreachable" if nobody
// held UDP port 4791. Holding it also keeps a second RoCE stack off the interface.
datapath::UdpSocket HoldRocePort(int interface);

// While this is open the kernel speaks IGMP or MLD for the group, and the NIC accepts its frames.
UniqueFd JoinMulticastGroup(int interface, const wire::IpAddress& group);

}  // namespace verbsd::daemon
