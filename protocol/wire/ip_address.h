#pragma once

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <utility>

namespace verbsd::wire {

using Ipv4Bytes = std::array<uint8_t, 4>;

// An IPv6 address, or an IPv4 address mapped as ::ffff:a.b.c.d. On RoCEv2 this is also the GID.
struct IpAddress {
  std::array<uint8_t, 16> bytes{};

  static constexpr IpAddress FromV4(Ipv4Bytes v4) {
    return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, v4[0], v4[1], v4[2], v4[3]}};
  }

  static IpAddress FromGid(const uint8_t* gid) {
    IpAddress address;
    std::copy_n(gid, address.bytes.size(), address.bytes.begin());
    return address;
  }

  Ipv4Bytes v4() const { return {bytes[12], bytes[13], bytes[14], bytes[15]}; }

  bool is_v4() const {
    const Words mine = words(), prefix = FromV4({}).words();
    return (mine[0] | mine[1]) == 0 && mine[2] == prefix[2];
  }
  bool is_unspecified() const { return *this == IpAddress{} || *this == FromV4({}); }
  bool is_multicast() const { return is_v4() ? bytes[12] >> 4 == 0xe : bytes[0] == 0xff; }
  bool is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }
  bool is_loopback() const { return is_v4() ? bytes[12] == 127 : *this == LoopbackOfFamily(); }

  // Returns 127.0.0.1 or ::1.
  IpAddress LoopbackOfFamily() const {
    return is_v4() ? FromV4({127, 0, 0, 1})
                   : IpAddress{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
  }

  std::string ToString() const {
    std::array<char, INET6_ADDRSTRLEN> text{};
    if (is_v4()) return inet_ntop(AF_INET, v4().data(), text.data(), text.size());
    return inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
  }

  // Each packet needs a dozen comparisons, and the default would call memcmp for each.
  using Words = std::array<uint32_t, 4>;
  constexpr Words words() const { return std::bit_cast<Words>(bytes); }
  bool operator==(const IpAddress& other) const {
    const Words a = words(), b = other.words();
    return ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3])) == 0;
  }

  template <typename H>
  friend H AbslHashValue(H state, const IpAddress& address) {
    return H::combine_contiguous(std::move(state), address.bytes.data(), address.bytes.size());
  }
};

}  // namespace verbsd::wire
