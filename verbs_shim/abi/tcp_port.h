#pragma once

#include <netinet/in.h>

#include <cstdint>

// Two commands that the shim adds to those of an RDMA CM channel. With them a process moves a TCP
// port from the channel's listeners, which hold it for iWARP, to a socket of its own.
namespace verbsd::abi {

// Fails with EADDRINUSE if no listener has given up the port.
inline constexpr uint32_t kYieldTcpPort = 0x10000;
// Undoes that, because the socket has not got the port after all.
inline constexpr uint32_t kRetakeTcpPort = 0x10001;

// The body of both: what the socket is to be bound to.
struct TcpPort {
  sockaddr_in6 address{};  // Of either family.
  uint32_t v6_only = 0;
};

}  // namespace verbsd::abi
