#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "protocol/bytes.h"
#include "protocol/wire/big_endian.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::wire {

using MacAddress = std::array<uint8_t, 6>;

struct EthernetHeader {
  static constexpr uint16_t kIpv4 = 0x0800;
  static constexpr uint16_t kIpv6 = 0x86dd;
  // An 802.1Q tag has this type, then the priority and the VLAN, and the real type follows it.
  static constexpr uint16_t kVlan = 0x8100;
  static constexpr uint16_t kVlanIdMask = 0x0fff;
  static constexpr uint16_t kTagSize = 4;

  MacAddress destination{};
  MacAddress source{};
  Be16 ether_type;
};
static_assert(sizeof(EthernetHeader) == 14);

inline uint16_t EtherTypeOf(const IpAddress& address) {
  return address.is_v4() ? EthernetHeader::kIpv4 : EthernetHeader::kIpv6;
}

// Returns nothing for a non-IP frame or one in a VLAN. A tag for VLAN 0 carries only a priority.
inline Bytes IpDatagramOf(Bytes frame) {
  if (frame.size() < sizeof(EthernetHeader) + EthernetHeader::kTagSize) return {};
  uint16_t type = Take<EthernetHeader>(frame).ether_type;
  if (type == EthernetHeader::kVlan && (Take<Be16>(frame) & EthernetHeader::kVlanIdMask) == 0) {
    type = Take<Be16>(frame);
  }
  return type == EthernetHeader::kIpv4 || type == EthernetHeader::kIpv6 ? frame : Bytes{};
}

// Returns fe80:: with the modified EUI-64 of RFC 4291 appendix A.
inline IpAddress LinkLocalAddress(const MacAddress& mac) {
  return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, static_cast<uint8_t>(mac[0] ^ 2), mac[1], mac[2], 0xff,
           0xfe, mac[3], mac[4], mac[5]}};
}

// Returns the MAC address that can be derived from an IP address, if any: a multicast group's (RFC
// 1112 and 2464), or the one in a link-local address.
inline std::optional<MacAddress> ImpliedMac(const IpAddress& address) {
  const auto& b = address.bytes;
  if (address.is_multicast()) {
    if (!address.is_v4()) return MacAddress{0x33, 0x33, b[12], b[13], b[14], b[15]};
    return MacAddress{0x01, 0x00, 0x5e, static_cast<uint8_t>(b[13] & 0x7f), b[14], b[15]};
  }
  const MacAddress mac{static_cast<uint8_t>(b[8] ^ 2), b[9], b[10], b[13], b[14], b[15]};
  if (LinkLocalAddress(mac) == address) return mac;
  return std::nullopt;
}

}  // namespace verbsd::wire
