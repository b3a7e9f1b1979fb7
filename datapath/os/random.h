#pragma once

#include <sys/random.h>

#include "datapath/os/posix.h"

namespace verbsd {

// From the kernel, since keys, QP numbers and first PSNs must not be guessable.
template <typename T = uint32_t>
T Random() {
  T value{};
  CheckCall(getrandom(&value, sizeof value, 0), "drawing a random number");
  return value;
}

}  // namespace verbsd
