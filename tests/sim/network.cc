#include "tests/sim/network.h"

#include <gtest/gtest.h>

namespace verbsd::sim {

void Network::Step() {
  auto event = events_.extract(events_.begin());
  now_ = std::max(now_, event.key());
  event.mapped()();
}

void Network::RunFor(Duration duration) {
  const Time end = now_ + duration;
  RunUntil([] { return false; }, duration);
  now_ = end;
}

bool Network::RunUntil(const std::function<bool()>& done, Duration limit) {
  const Time end = now_ + limit;
  while (!done()) {
    if (events_.empty() || events_.begin()->first > end) return false;
    Step();
  }
  return true;
}

void Network::Attach(const wire::IpAddress& address, std::function<void(Buffer)> receive) {
  hosts_[address.bytes] = std::move(receive);
}

void Network::Send(Buffer datagram) {
  wire::Datagram parsed;
  wire::Packet packet;
  ASSERT_FALSE(wire::ParseDatagram(datagram, parsed));
  ASSERT_FALSE(wire::ParsePacket(parsed.udp_payload, packet));
  const size_t payload_size = std::exchange(packet.payload, {}).size();
  log.push_back({now_, parsed.flow.source, packet, payload_size});

  const auto host = hosts_.find(parsed.flow.destination.bytes);
  if (lose(log.back()) || host == hosts_.end() || dice.Chance(faults.drop)) return;
  if (dice.Chance(faults.corrupt)) {
    datagram[dice.Between(0, static_cast<uint32_t>(datagram.size() - 1))] ^=
        static_cast<uint8_t>(1 << dice.Between(0, 7));
  }
  for (int copies = dice.Chance(faults.repeat) ? 2 : 1; copies > 0; --copies) {
    Duration delay = kLatency;
    if (dice.Chance(faults.delay)) {
      delay += Duration(dice.Between(0, static_cast<uint32_t>(faults.longest_delay.count())));
    }
    After(delay, [&receive = host->second, datagram] { receive(datagram); });
  }
}

}  // namespace verbsd::sim
