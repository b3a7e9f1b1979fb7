#pragma once

#include <cstdint>
#include <span>

#include "verbs_shim/core/connection.h"
#include "verbs_shim/core/files.h"

namespace verbsd::shim {

// A NETLINK_RDMA socket. The application's descriptor is a Unix socket to which the daemon sends
// its answers, so only sending and addresses need emulation.
class NetlinkSocket final : public File {
 public:
  // Takes the flags of socket(2)'s type. Returns a descriptor, or -1 and errno.
  static int Open(int flags);
  static bool Is(int fd);
  // Returns what bind(2) would.
  static int Bind(const sockaddr* address, socklen_t size);

  int Write(int fd, std::span<const uint8_t> written) override;

 private:
  NetlinkSocket() : File(Kind::kNetlink) {}

  Connection connection_;
};

}  // namespace verbsd::shim
