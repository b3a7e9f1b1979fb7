#include "daemon/device/link_rate.h"

#include <linux/ethtool.h>
#include <linux/if.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "datapath/os/posix.h"

namespace verbsd::daemon {
namespace {

// Returns the speed in Mbit/s. /sys/class/net may belong to another network namespace.
uint32_t SpeedOf(const std::string& netdev) {
  ethtool_cmd settings{.cmd = ETHTOOL_GSET};
  ifreq request{};
  netdev.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = &settings;
  const UniqueFd any(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const uint32_t speed =
      ioctl(any.get(), SIOCETHTOOL, &request) == 0 ? ethtool_cmd_speed(&settings) : 0;
  return speed == 0 || speed == static_cast<uint32_t>(SPEED_UNKNOWN) ? SPEED_10000 : speed;
}

}  // namespace

LinkRate LinkRate::Of(const std::string& netdev) {
  constexpr uint8_t k1x = 1, k4x = 2, k2x = 16;
  constexpr uint8_t kSdr = 1, kDdr = 2, kQdr = 4, kEdr = 32, kHdr = 64, kNdr = 128;
  static constexpr auto kRates = std::to_array<LinkRate>({
      {2'500, k1x, kSdr, "2.5 Gb/sec (1X SDR)"},
      {5'000, k1x, kDdr, "5 Gb/sec (1X DDR)"},
      {10'000, k1x, kQdr, "10 Gb/sec (1X QDR)"},
      {20'000, k4x, kDdr, "20 Gb/sec (4X DDR)"},
      {25'000, k1x, kEdr, "25 Gb/sec (1X EDR)"},
      {40'000, k4x, kQdr, "40 Gb/sec (4X QDR)"},
      {50'000, k2x, kEdr, "50 Gb/sec (2X EDR)"},
      {100'000, k4x, kEdr, "100 Gb/sec (4X EDR)"},
      {200'000, k4x, kHdr, "200 Gb/sec (4X HDR)"},
      {UINT32_MAX, k4x, kNdr, "400 Gb/sec (4X NDR)"},
  });
  return *std::ranges::lower_bound(kRates, SpeedOf(netdev), {}, &LinkRate::megabits_per_second);
}

}  // namespace verbsd::daemon
