#pragma once

#include <chrono>
#include <cstdint>

#include "protocol/time.h"

namespace verbsd::iwarp {

// What an operator may choose. config::IwarpSettings describes each.
struct Options {
  uint8_t mpa_revision = 2;
  bool crc = true;
  bool markers = false;
  bool peer_to_peer = true;
  bool extensions = true;
  Duration receive_wait = std::chrono::seconds(1);
  Duration timeout = std::chrono::seconds(30);
};

}  // namespace verbsd::iwarp
