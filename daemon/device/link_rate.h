#pragma once

#include <cstdint>
#include <string>

namespace verbsd::daemon {

// An Ethernet speed in InfiniBand's terms, as in Linux's ib_get_eth_speed.
struct LinkRate {
  uint32_t megabits_per_second;  // The fastest Ethernet that has this rate.
  uint8_t width, speed;          // These are coded as in ibv_port_attr.
  const char* text;              // This is as sysfs has it.

  // An interface that reports no speed, as a virtual one may, counts as 10 Gbit/s.
  static LinkRate Of(const std::string& netdev);
};

}  // namespace verbsd::daemon
