#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace verbsd::config {

enum class LinkKind : uint8_t {
  kAfPacket,
  kNone,  // The device reaches only this host.
};

enum class Transport : uint8_t { kRoce, kIwarp };

// The order of these two is that of the datapath's own enumerations.
enum class PollContext : uint8_t { kBusy, kInterrupt, kAdaptive };
enum class LogLevel : uint8_t { kError, kWarning, kInfo, kDebug };

struct DeviceSettings {
  std::string netdev;
  LinkKind link = LinkKind::kAfPacket;
  Transport transport = Transport::kRoce;
};

struct IwarpSettings {
  unsigned mpa_revision = 2;  // The highest that we speak.
  bool crc = true;            // Ask for CRCs. They are on if either end asks.
  bool markers = false;       // Ask to be sent markers.
  bool peer_to_peer = true;  // Offer a ready-to-receive message, so that either end may send first.
  bool extensions = true;    // RFC 7306: atomics and immediate data.
  // How long a SEND waits for a receive to be posted.
  std::chrono::milliseconds receive_wait{1000};
  // How long a peer has for each step of connecting or closing.
  std::chrono::milliseconds timeout{30000};
};

struct Settings {
  std::vector<DeviceSettings> devices;
  IwarpSettings iwarp;
  unsigned workers = 1;
  PollContext poll_context = PollContext::kAdaptive;
  bool adaptive_moderation = false;
  LogLevel log_level = LogLevel::kInfo;
  // Serves one user and only this host, on every interface, and leaves when unused.
  bool is_private = false;
};

}  // namespace verbsd::config
