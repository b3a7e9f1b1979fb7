#include "tests/harness/sim/network.h"

#include <gtest/gtest.h>

#include "protocol/wire/udp_ip.h"

namespace verbsd::sim {

void Network::RunFor(Duration duration) {
  const Time end = now_ + duration;
  RunUntil([] { return false; }, duration);
  now_ = end;
}

bool Network::RunUntil(const std::function<bool()>& done, Duration limit) {
  const Time end = now_ + limit;
  while (!done()) {
    if (events_.empty() || events_.begin()->first > end) return false;
    auto event = events_.extract(events_.begin());
    now_ = std::max(now_, event.key());
    event.mapped()();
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
  ASSERT_FALSE(wire::ParsePacket(parsed.payload, packet));
  const size_t payload_size = std::exchange(packet.payload, {}).size();
  const Record record{now_, parsed.flow.source, packet, payload_size, parsed.flow.traffic_class};
  if (keeps_log) log.push_back(record);

  const auto host = hosts_.find(parsed.flow.destination.bytes);
  if (lose(record) || host == hosts_.end() || rng.Chance(faults.drop)) return;
  Time departure = now_;
  if (const auto port = ports_.find(host->first); port != ports_.end()) {
    wire::Flow flow = parsed.flow;
    if (wire::EcnOf(flow.traffic_class) != wire::Ecn::kNotEct &&
        rng.Chance(port->second.MarkingChance(now_))) {
      flow.traffic_class = wire::WithEcn(flow.traffic_class, wire::Ecn::kCe);
      wire::EmitDatagramHeaders(flow, datagram);
    }
    const std::optional<Time> sent_at = port->second.Enqueue(now_, datagram.size());
    if (!sent_at) return;
    departure = *sent_at;
  }
  if (rng.Chance(faults.corrupt)) {
    datagram[rng.Between(0, static_cast<uint32_t>(datagram.size() - 1))] ^=
        static_cast<uint8_t>(1 << rng.Between(0, 7));
  }
  for (int copies = rng.Chance(faults.duplicate) ? 2 : 1; copies > 0; --copies) {
    Duration delay = latency;
    if (rng.Chance(faults.delay)) {
      delay += Duration(rng.Between(0, static_cast<uint32_t>(faults.max_delay.count())));
    }
    At(departure + delay, [&receive = host->second, datagram] { receive(datagram); });
  }
}

}  // namespace verbsd::sim
