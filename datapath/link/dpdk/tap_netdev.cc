#include "datapath/link/dpdk/tap_netdev.h"

#include <linux/if_tun.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <sys/ioctl.h>

#include <stdexcept>
#include <tuple>

#include "datapath/link/drop_in.h"

namespace verbsd::datapath {

TapNetdev::TapNetdev(std::string name, const wire::MacAddress& mac)
    : name_(std::move(name)),
      mac_(mac),
      fd_(CheckCall(open("/dev/net/tun", O_RDWR | O_CLOEXEC | O_NONBLOCK),
                    "link dpdk needs /dev/net/tun for its TAP (`modprobe tun`, or pass the device "
                    "into the container)" +
                        NameDropIn("dpdk"))) {
  if (name_.size() >= IFNAMSIZ) throw std::runtime_error(name_ + " is too long for an interface");
  Attach();
}

void TapNetdev::Attach() {
  const bool exists = if_nametoindex(name_.c_str()) != 0;
  ifreq request{};
  name_.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TAP | IFF_NO_PI;
  if (ioctl(fd(), TUNSETIFF, &request) != 0) {
    CheckCall(-1, errno == EPERM
                      ? "link dpdk needs CAP_NET_ADMIN, or a TAP made for it by `ip tuntap add " +
                            name_ + " mode tap user USER`" + NameDropIn("dpdk")
                      : "with link dpdk, " + name_ +
                            " must be a new name or an idle TAP: give the port a name of its own");
  }
  ioctl(fd(), TUNSETCARRIER, &carrier_);
  if (exists) return;

  const std::string doing = "setting up " + name_;
  request.ifr_hwaddr.sa_family = ARPHRD_ETHER;
  std::ranges::copy(mac_, request.ifr_hwaddr.sa_data);
  CheckCall(ioctl(fd(), SIOCSIFHWADDR, &request), doing);
  const UniqueFd any(CheckCall(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), doing));
  CheckCall(ioctl(any.get(), SIOCGIFFLAGS, &request), doing);
  request.ifr_flags |= IFF_UP;
  CheckCall(ioctl(any.get(), SIOCSIFFLAGS, &request), doing);
}

size_t TapNetdev::Read(MutableBytes out) {
  const ssize_t size = read(fd(), out.data(), out.size());
  if (size < 0 && errno == EBADFD) Attach();
  return std::max<ssize_t>(size, 0);
}

void TapNetdev::Write(Bytes frame) const { std::ignore = write(fd(), frame.data(), frame.size()); }

void TapNetdev::SetCarrier(bool on) {
  if (std::exchange(carrier_, int{on}) != int{on}) ioctl(fd(), TUNSETCARRIER, &carrier_);
}

}  // namespace verbsd::datapath
