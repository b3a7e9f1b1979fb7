#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <vector>

#include "protocol/time.h"
#include "protocol/wire/packet.h"
#include "protocol/wire/udp_ip.h"
#include "tests/harness/sim/switch.h"

namespace verbsd::sim {

using namespace std::chrono_literals;
using Buffer = std::vector<uint8_t>;

constexpr wire::IpAddress AddressOf(uint8_t host, bool ipv6 = false) {
  if (!ipv6) return wire::IpAddress::FromV4({192, 0, 2, host});
  return {{0xfd, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host}};
}

inline constexpr wire::IpAddress kAddressA = AddressOf(1), kAddressB = AddressOf(2);

// The source of all randomness in a run. Standard distributions differ by library, so it uses none.
class Rng {
 public:
  explicit Rng(uint64_t seed) : engine_(seed) {}

  uint64_t Bits() { return engine_(); }
  // The range includes both bounds.
  uint32_t Between(uint32_t low, uint32_t high) {
    return low + static_cast<uint32_t>(Bits() % (uint64_t{high} - low + 1));
  }
  bool Chance(double probability) {
    return static_cast<double>(Bits() >> 11) < probability * 0x1p53;
  }

 private:
  std::mt19937_64 engine_;
};

struct Faults {
  double drop = 0;
  double duplicate = 0;
  double corrupt = 0;
  double delay = 0;  // A delayed packet is overtaken by later ones.
  Duration max_delay = 200us;
};

// A virtual clock, and a network between hosts that runs on it.
class Network {
 public:
  static constexpr Duration kLatency = 10us;

  // A packet that was sent, whether or not it arrived.
  struct Record {
    Time time;
    wire::IpAddress source;
    wire::Packet packet;  // Its payload is empty.
    size_t payload_size;
    uint8_t traffic_class;
  };

  explicit Network(uint64_t seed) : rng(seed) {}

  Time now() const { return now_; }
  void At(Time time, std::function<void()> action) { events_.emplace(time, std::move(action)); }
  void After(Duration delay, std::function<void()> action) { At(now_ + delay, std::move(action)); }

  void RunFor(Duration duration);
  // Returns false if `limit` passes, or no event is left, before `done` holds.
  bool RunUntil(const std::function<bool()>& done, Duration limit = 60s);

  void Attach(const wire::IpAddress& address, std::function<void(Buffer)> receive);
  void Send(Buffer datagram);
  // Puts a switch port in front of a host. Without one, the host's link has unlimited bandwidth.
  SwitchPort& PortTo(const wire::IpAddress& host) { return ports_[host.bytes]; }

  Rng rng;
  Faults faults;
  Duration latency = kLatency;
  // The network drops each packet for which this returns true.
  std::function<bool(const Record&)> lose = [](const Record&) { return false; };
  std::vector<Record> log;
  bool keeps_log = true;

 private:
  Time now_{};
  std::multimap<Time, std::function<void()>> events_;
  std::map<std::array<uint8_t, 16>, std::function<void(Buffer)>> hosts_;
  std::map<std::array<uint8_t, 16>, SwitchPort> ports_;
};

}  // namespace verbsd::sim
