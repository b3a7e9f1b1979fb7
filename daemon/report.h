#pragma once

#include <cstdint>

#include "daemon/device.h"
#include "daemon/session.h"

namespace verbsd::daemon {

// What verbsctl shows, as a file of JSON: too much for one message.
UniqueFd WriteReport(const Devices& devices, const Census& census, uint64_t bad_requests);

}  // namespace verbsd::daemon
