#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>

#include "datapath/os/posix.h"

namespace verbsd::datapath {

// This is IPV6_FLOWINFO. glibc lacks it, and some versions of <linux/in6.h> then hide it too.
inline constexpr int kIpv6FlowInfo = 11;

// A UDP socket on one interface, for IPv4 and, if the kernel has it, IPv6.
class UdpSocket {
 public:
  explicit UdpSocket(int interface);

  int fd() const { return fd_.get(); }
  bool has_ipv6() const { return has_ipv6_; }

  bool TrySet(int level, int option, const auto& value) const {
    return setsockopt(fd(), level, option, &value, sizeof value) == 0;
  }
  void Set(int level, int option, const auto& value) const {
    CheckCall(TrySet(level, option, value) ? 0 : -1, "setting up a UDP socket");
  }

  // Has the kernel drop whatever arrives.
  void RefuseAll() const;
  // These bind to the wildcard address. BindToAnyPort returns the port, for use as a source.
  bool TryBind(uint16_t port) const;
  uint16_t BindToAnyPort() const;
  void BindToRocePort() const;

 private:
  UniqueFd fd_;
  bool has_ipv6_;
};

}  // namespace verbsd::datapath
