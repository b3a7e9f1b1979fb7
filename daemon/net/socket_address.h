#pragma once

#include <netinet/in.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include <absl/strings/str_cat.h>

#include "protocol/wire/ip_address.h"

namespace verbsd::daemon {

// An IP address and port. As in the RDMA CM's ABI, a sockaddr_in6 holds either family.
struct SocketAddress {
  wire::IpAddress ip;
  uint16_t port = 0;
  uint32_t scope = 0;  // The interface of a link-local address.

  static std::optional<SocketAddress> From(const sockaddr_in6& any) {
    if (any.sin6_family == AF_INET6) {
      return SocketAddress{wire::IpAddress::FromGid(any.sin6_addr.s6_addr), ntohs(any.sin6_port),
                           any.sin6_scope_id};
    }
    if (any.sin6_family != AF_INET) return std::nullopt;
    sockaddr_in v4{};
    std::memcpy(&v4, &any, sizeof v4);
    return SocketAddress{wire::IpAddress::FromV4(std::bit_cast<wire::Ipv4Bytes>(v4.sin_addr)),
                         ntohs(v4.sin_port)};
  }

  std::string ToString() const {
    return ip.is_v4() ? absl::StrCat(ip.ToString(), ":", port)
                      : absl::StrCat("[", ip.ToString(), "]:", port);
  }

  sockaddr_in6 ToSockaddr() const {
    sockaddr_in6 any{};
    if (!ip.is_v4()) {
      return {AF_INET6, htons(port), 0, std::bit_cast<in6_addr>(ip.bytes),
              ip.is_link_local() ? scope : 0};
    }
    const sockaddr_in v4{AF_INET, htons(port), std::bit_cast<in_addr>(ip.v4())};
    std::memcpy(&any, &v4, sizeof v4);
    return any;
  }
};

inline int FamilyOf(const wire::IpAddress& address) { return address.is_v4() ? AF_INET : AF_INET6; }

}  // namespace verbsd::daemon
