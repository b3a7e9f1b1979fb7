#pragma once

#include <cstdint>

// The values of rdma_cm_event_type. librdmacm's header cannot be included beside the kernel's.
namespace verbsd {

inline constexpr uint32_t kAddressResolved = 0;
inline constexpr uint32_t kAddressError = 1;
inline constexpr uint32_t kRouteResolved = 2;
inline constexpr uint32_t kConnectRequest = 4;
inline constexpr uint32_t kConnectResponse = 5;
inline constexpr uint32_t kConnectError = 6;
inline constexpr uint32_t kUnreachable = 7;
inline constexpr uint32_t kRejected = 8;
inline constexpr uint32_t kEstablished = 9;
inline constexpr uint32_t kDisconnected = 10;
inline constexpr uint32_t kDeviceRemoval = 11;
inline constexpr uint32_t kMulticastJoin = 12;
inline constexpr uint32_t kMulticastError = 13;
inline constexpr uint32_t kTimeWaitExit = 15;
inline constexpr uint32_t kUserEvent = 18;
inline constexpr uint32_t kInternalEvent = 19;

// The Q_Key of the RDMA CM's UD QPs, which librdmacm calls RDMA_UDP_QKEY.
inline constexpr uint32_t kUdpQkey = 0x01234567;

}  // namespace verbsd
