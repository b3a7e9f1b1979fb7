#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace verbsd::config {

enum class LinkKind : uint8_t {
  kAfPacket,
  kNone,  // The device reaches only this host.
};

// The order of these two is that of the datapath's own enumerations.
enum class PollContext : uint8_t { kBusy, kInterrupt, kAdaptive };
enum class LogLevel : uint8_t { kError, kWarning, kInfo, kDebug };

struct DeviceSettings {
  std::string netdev;
  LinkKind link = LinkKind::kAfPacket;
};

struct Settings {
  std::vector<DeviceSettings> devices;
  unsigned workers = 1;
  PollContext poll_context = PollContext::kAdaptive;
  bool adaptive_moderation = false;
  LogLevel log_level = LogLevel::kInfo;
  // Serves one user and only this host, on every interface, and leaves when unused.
  bool is_private = false;
};

}  // namespace verbsd::config
