#pragma once

#include <syslog.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "config/limits.h"

namespace verbsd::config {

enum class LinkKind : uint8_t {
  kAuto,  // This means kSocket, or kNone on a loopback interface.
  kAfPacket,
  kAfXdp,
  kDpdk,
  kSocket,
  kNone,  // The device reaches only this host.
};
inline constexpr std::array kLinkNames{"auto", "af_packet", "af_xdp", "dpdk", "socket", "none"};

inline const char* NameOf(LinkKind kind) { return kLinkNames[static_cast<size_t>(kind)]; }

enum class Transport : uint8_t { kRoce, kIwarp };
inline constexpr std::array kTransportNames{"roce", "iwarp"};

inline const char* NameOf(Transport kind) { return kTransportNames[static_cast<size_t>(kind)]; }

enum class PollContext : uint8_t { kBusy, kInterrupt, kAdaptive };
inline constexpr std::array kPollNames{"busy", "interrupt", "adaptive"};

inline const char* NameOf(PollContext kind) { return kPollNames[static_cast<size_t>(kind)]; }

// A log level is one of these syslog priorities.
inline constexpr std::array kLogLevels{LOG_ERR, LOG_WARNING, LOG_INFO, LOG_DEBUG};
inline constexpr std::array kLogLevelNames{"error", "warning", "info", "debug"};

inline const char* LogLevelName(int priority) {
  return kLogLevelNames.at(std::ranges::find(kLogLevels, priority) - kLogLevels.begin());
}

struct DeviceSettings {
  std::string netdev;
  LinkKind link = LinkKind::kAuto;
  Transport transport = Transport::kRoce;
  // With the dpdk link, this is a PCI address or a vdev string, and `netdev` names the port's TAP.
  std::string dpdk_port;
  std::string name = std::string(NameOf(transport)) + "_" + netdev;
};

struct RoceSettings {
  bool ecn = true;       // RC packets are ECN-capable, and a CNP lowers their QP's rate.
  bool bulk_leg = true;  // Offer the bulk leg to peers, and accept their offers.
  unsigned max_mtu =
      4096;  // A port's RDMA MTU is the largest that fits both this and its interface.
};

struct IwarpSettings {
  unsigned mpa_revision = 2;  // The highest MPA revision to negotiate.
  bool crc = true;            // Request MPA CRCs. They are used if either end requests them.
  bool markers = false;       // Request that the peer send MPA markers.
  bool peer_to_peer = true;   // Offer a ready-to-receive message, so either end may send first.
  bool extensions = true;     // Allow the atomics and immediate data of RFC 7306.
  bool port_mapper = true;    // Ask other hosts' port mappers, and answer them.
  // How long a SEND waits for a receive WR to be posted.
  std::chrono::milliseconds receive_wait{1000};
  // How long a peer has for each step of connecting or closing.
  std::chrono::milliseconds timeout{30000};
};

struct MetricsSettings {
  std::string listen;  // ADDRESS:PORT, or empty for no endpoint.
  // How often the counters in the sysfs tree are rewritten.
  std::chrono::milliseconds lifespan{1000};
};

struct Settings {
  std::string file;  // The config file that was read, if any.
  std::vector<DeviceSettings> devices;
  RoceSettings roce;
  IwarpSettings iwarp;
  unsigned workers = 1;
  unsigned packet_buffers = 0;  // Per worker. Zero means as many as the links need.
  PollContext poll_context = PollContext::kAdaptive;
  bool adaptive_moderation = false;
  int log_level = LOG_INFO;
  Limits limits;
  MetricsSettings metrics;
  std::string socket_group;  // Empty if anyone may connect.
  // A private daemon serves every interface to one user, within this host, and exits when unused.
  bool is_private = false;
  // Maps the default names of a private daemon's devices to those that --name gave.
  std::map<std::string, std::string> private_names;
};

}  // namespace verbsd::config
