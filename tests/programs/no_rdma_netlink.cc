// This library is preloaded ahead of the shim. It makes libibverbs find its devices in sysfs, as
// one that was built without netlink does.

#include <linux/netlink.h>
#include <sys/socket.h>

#include <cerrno>

#include "tests/harness/interpose.h"

int socket(int domain, int type, int protocol) noexcept {
  if (domain != AF_NETLINK || protocol != NETLINK_RDMA) {
    return Next(socket, "socket")(domain, type, protocol);
  }
  errno = EPROTONOSUPPORT;
  return -1;
}
