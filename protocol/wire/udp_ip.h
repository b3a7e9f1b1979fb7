#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/bytes.h"
#include "protocol/counters.h"
#include "protocol/wire/identifiers.h"
#include "protocol/wire/ip_address.h"

// The IP and UDP headers around a RoCEv2 packet (IBTA annex A17.3).
namespace verbsd::wire {

inline constexpr uint16_t kRocePort = 4791;
inline constexpr uint8_t kDefaultHopLimit = 64;

struct Ipv4Header {
  static constexpr uint16_t kDontFragment = 0x4000;
  static constexpr uint16_t kFragmentBits = 0x3fff;  // More fragments, and the offset.

  uint8_t version_and_length = 0x45;
  uint8_t type_of_service = 0;
  Be16 total_length;
  Be16 identification;
  Be16 flags_and_offset;
  uint8_t time_to_live = 0;
  uint8_t protocol = 0;
  Be16 checksum;
  Ipv4Bytes source{};
  Ipv4Bytes destination{};
};
static_assert(sizeof(Ipv4Header) == 20);

struct Ipv6Header {
  Be32 version_class_and_label;
  Be16 payload_length;
  uint8_t next_header = 0;
  uint8_t hop_limit = 0;
  IpAddress source;
  IpAddress destination;
};
static_assert(sizeof(Ipv6Header) == 40);

// The ECN field is the low two bits of the traffic class (RFC 3168 5).
enum class Ecn : uint8_t { kNotEct = 0, kEct1 = 1, kEct0 = 2, kCe = 3 };

constexpr Ecn EcnOf(uint8_t traffic_class) { return static_cast<Ecn>(traffic_class & 3); }

constexpr uint8_t WithEcn(uint8_t traffic_class, Ecn ecn) {
  return static_cast<uint8_t>((traffic_class & ~3) | static_cast<uint8_t>(ecn));
}

struct UdpHeader {
  Be16 source_port;
  Be16 destination_port;
  Be16 length;
  Be16 checksum;
};
static_assert(sizeof(UdpHeader) == 8);

// The header fields that stay the same from packet to packet.
struct Flow {
  IpAddress source;
  IpAddress destination;
  uint32_t flow_label = 0;
  uint16_t source_port = 0;
  uint8_t traffic_class = 0;
  uint8_t hop_limit = 0;
  // This is in no header. It is 0 unless a connected QP in this daemon sent the packet directly.
  QpNumber source_qp{};

  size_t header_size() const {
    return (destination.is_v4() ? sizeof(Ipv4Header) : sizeof(Ipv6Header)) + sizeof(UdpHeader);
  }
  bool operator==(const Flow&) const = default;
};

// The headers in front of a payload, both parsed and as they were received.
struct Envelope {
  Flow flow;
  Bytes headers;
};

// Views of one received datagram, without any padding that the link added.
struct Datagram : Envelope {
  Bytes whole;
  Bytes payload;
};

// Parses only the IP header, so TCP uses it too. It sets no port in `out`.
Drop ParseIp(Bytes in, uint8_t protocol, Datagram& out);
// Writes the IP header of a datagram of `size` bytes at the front of `out`, and steps past it.
void PutIpHeader(const Flow& flow, uint8_t protocol, size_t size, MutableBytes& out);

// Accepts only UDP to the RoCE port, unfragmented and without options. The UDP checksum is not
// checked: the ICRC covers more, and a raw link can see it before an offload has filled it in.
Drop ParseDatagram(Bytes in, Datagram& out);

// This holds the IP and UDP headers of any flow.
using HeaderBuffer = std::array<uint8_t, sizeof(Ipv6Header) + sizeof(UdpHeader)>;

// Writes the IP and UDP headers for a payload at the front of `out`, and returns them.
Bytes EmitDatagramHeaders(const Flow& flow, size_t payload_size, MutableBytes out);
// Fills in the first flow.header_size() bytes of `datagram`, which has its final length.
inline void EmitDatagramHeaders(const Flow& flow, MutableBytes datagram) {
  EmitDatagramHeaders(flow, datagram.size() - flow.header_size(), datagram);
}

// Returns the UDP source port that spreads connections over ECMP paths, as Linux chooses it.
uint16_t EntropyPort(uint32_t flow_label, QpNumber local_qp = {}, QpNumber remote_qp = {});

}  // namespace verbsd::wire
