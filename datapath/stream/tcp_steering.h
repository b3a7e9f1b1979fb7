#pragma once

#include <cstddef>
#include <cstdint>

#include <absl/container/flat_hash_map.h>

#include "protocol/tcp/segment.h"

namespace verbsd::datapath {

// Which TCP segments on a port are ours, and for which worker. The rest are the kernel's. Workers
// only read it, and the control thread changes it with all of them paused.
struct TcpSteering {
  // The worker that has the listeners, and each connection until it has a QP.
  static constexpr size_t kHome = 0;

  absl::flat_hash_map<tcp::Endpoints, size_t> connections;
  // How many listeners each port has. They take the connections that are not yet accepted.
  absl::flat_hash_map<uint16_t, int> listened;
};

}  // namespace verbsd::datapath
