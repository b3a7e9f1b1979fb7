#include "protocol/wire/udp_ip.h"

#include <bit>

namespace verbsd::wire {
namespace {

constexpr uint8_t kUdp = 17;
constexpr uint32_t kFlowLabelMask = 0xfffff;

uint32_t HalvesAdded(uint32_t word) { return (word >> 16) + (word & 0xffff); }

// This sums field by field, so that a header being built can stay in registers.
uint16_t InternetChecksum(const Ipv4Header& ip) {
  uint32_t sum = (ip.version_and_length << 8 | ip.type_of_service) + ip.total_length +
                 ip.identification + ip.flags_and_offset + (ip.time_to_live << 8 | ip.protocol) +
                 ip.checksum + HalvesAdded(std::bit_cast<Be32>(ip.source)) +
                 HalvesAdded(std::bit_cast<Be32>(ip.destination));
  sum = HalvesAdded(sum);
  return static_cast<uint16_t>(~(sum + (sum >> 16)));
}

Drop ParseIpv4(Bytes in, uint8_t protocol, Datagram& out) {
  Bytes rest = in;
  const auto ip = Take<Ipv4Header>(rest);
  if (ip.version_and_length != Ipv4Header{}.version_and_length ||
      (ip.flags_and_offset & Ipv4Header::kFragmentBits) != 0 || InternetChecksum(ip) != 0) {
    return PortCounter::kDropBadIpHeader;
  }
  if (ip.protocol != protocol) return PortCounter::kDropNotRoce;
  if (ip.total_length > in.size() || ip.total_length < sizeof ip) {
    return PortCounter::kDropTruncated;
  }
  out.flow = {.source = IpAddress::FromV4(ip.source),
              .destination = IpAddress::FromV4(ip.destination),
              .traffic_class = ip.type_of_service,
              .hop_limit = ip.time_to_live};
  out.whole = in.first(ip.total_length);
  out.headers = in.first(sizeof ip);
  out.payload = out.whole.subspan(sizeof ip);
  return {};
}

Drop ParseIpv6(Bytes in, uint8_t protocol, Datagram& out) {
  if (in.size() < sizeof(Ipv6Header)) return PortCounter::kDropTruncated;
  Bytes rest = in;
  const auto ip = Take<Ipv6Header>(rest);
  // A mapped address on the wire would pass for an IPv4 peer.
  if (ip.source.is_v4() || ip.destination.is_v4()) return PortCounter::kDropBadIpHeader;
  if (ip.next_header != protocol) return PortCounter::kDropNotRoce;
  if (ip.payload_length > rest.size()) return PortCounter::kDropTruncated;
  out.flow = {.source = ip.source,
              .destination = ip.destination,
              .flow_label = ip.version_class_and_label & kFlowLabelMask,
              .traffic_class = static_cast<uint8_t>(ip.version_class_and_label >> 20),
              .hop_limit = ip.hop_limit};
  out.whole = in.first(sizeof ip + ip.payload_length);
  out.headers = in.first(sizeof ip);
  out.payload = out.whole.subspan(sizeof ip);
  return {};
}

}  // namespace

Drop ParseIp(Bytes in, uint8_t protocol, Datagram& out) {
  if (in.size() < sizeof(Ipv4Header)) return PortCounter::kDropTruncated;
  return in[0] >> 4 == 6 ? ParseIpv6(in, protocol, out) : ParseIpv4(in, protocol, out);
}

Drop ParseDatagram(Bytes in, Datagram& out) {
  if (const Drop drop = ParseIp(in, kUdp, out)) return drop;
  if (out.payload.size() < sizeof(UdpHeader)) return PortCounter::kDropTruncated;

  const auto udp = Take<UdpHeader>(out.payload);
  out.headers = in.first(out.headers.size() + sizeof udp);
  if (udp.destination_port != kRocePort) return PortCounter::kDropNotRoce;
  if (udp.length != sizeof udp + out.payload.size()) return PortCounter::kDropBadLength;
  out.flow.source_port = udp.source_port;
  return {};
}

void PutIpHeader(const Flow& flow, uint8_t protocol, size_t size, MutableBytes& out) {
  if (flow.destination.is_v4()) {
    Ipv4Header ip{.type_of_service = flow.traffic_class,
                  .total_length = static_cast<uint16_t>(size),
                  .flags_and_offset = Ipv4Header::kDontFragment,
                  .time_to_live = flow.hop_limit,
                  .protocol = protocol,
                  .source = flow.source.v4(),
                  .destination = flow.destination.v4()};
    ip.checksum = InternetChecksum(ip);
    Put(out, ip);
  } else {
    Put(out, Ipv6Header{.version_class_and_label = 6U << 28 | uint32_t{flow.traffic_class} << 20 |
                                                   (flow.flow_label & kFlowLabelMask),
                        .payload_length = static_cast<uint16_t>(size - sizeof(Ipv6Header)),
                        .next_header = protocol,
                        .hop_limit = flow.hop_limit,
                        .source = flow.source,
                        .destination = flow.destination});
  }
}

Bytes EmitDatagramHeaders(const Flow& flow, size_t payload_size, MutableBytes out) {
  const Bytes headers = out.first(flow.header_size());
  PutIpHeader(flow, kUdp, headers.size() + payload_size, out);
  Put(out, UdpHeader{.source_port = flow.source_port,
                     .destination_port = kRocePort,
                     .length = static_cast<uint16_t>(sizeof(UdpHeader) + payload_size)});
  return headers;
}

uint16_t EntropyPort(uint32_t flow_label, QpNumber local_qp, QpNumber remote_qp) {
  uint64_t label = flow_label;
  if (label == 0) {
    label = uint64_t{ToInteger(local_qp)} * ToInteger(remote_qp);
    label ^= label >> 20;
    label ^= label >> 40;
  }
  label &= kFlowLabelMask;
  return static_cast<uint16_t>(0xc000 | (label ^ label >> 14));
}

}  // namespace verbsd::wire
