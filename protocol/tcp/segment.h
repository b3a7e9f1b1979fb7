#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include <boost/container/static_vector.hpp>

#include "protocol/bytes.h"
#include "protocol/counters.h"
#include "protocol/wire/udp_ip.h"

// The TCP header and its options (RFC 9293 3.1, RFC 7323 and RFC 2018).
namespace verbsd::tcp {

inline constexpr uint8_t kIpProtocol = 6;

inline constexpr uint8_t kFin = 0x01;
inline constexpr uint8_t kSyn = 0x02;
inline constexpr uint8_t kRst = 0x04;
inline constexpr uint8_t kPsh = 0x08;
inline constexpr uint8_t kAck = 0x10;

// A sequence number that does not wrap. The wire carries its low 32 bits, and a receiver restores
// the rest from a number it knows to be close, so ordinary comparisons hold everywhere.
using Seq = int64_t;

constexpr uint32_t WireSeq(Seq seq) { return static_cast<uint32_t>(seq); }

constexpr Seq RestoreSeq(uint32_t low_bits, Seq near) {
  return near + static_cast<int32_t>(low_bits - WireSeq(near));
}

// From `begin` up to, and not including, `end`.
struct Range {
  Seq begin = 0;
  Seq end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

struct Header {
  wire::Be16 source_port;
  wire::Be16 destination_port;
  wire::Be32 seq;
  wire::Be32 ack;
  uint8_t data_offset = 0;  // In words, in the high four bits.
  uint8_t flags = 0;
  wire::Be16 window;
  wire::Be16 checksum;
  wire::Be16 urgent_pointer;
};
static_assert(sizeof(Header) == 20);

struct Timestamps {
  wire::Be32 value;
  wire::Be32 echo;
};

struct SackBlock {
  wire::Be32 left;
  wire::Be32 right;
};
using SackBlocks = boost::container::static_vector<SackBlock, 4>;

inline constexpr size_t kMaxOptionsSize = 40;
// These sizes include the option's padding.
inline constexpr size_t kTimestampsSize = 4 + sizeof(Timestamps);
constexpr size_t SackBlocksThatFit(size_t room) {
  return room < 4 ? 0 : (room - 4) / sizeof(SackBlock);
}

// The four-tuple that identifies a connection, from this host's point of view.
struct Endpoints {
  wire::IpAddress local;
  wire::IpAddress remote;
  uint16_t local_port = 0;
  uint16_t remote_port = 0;

  // Returns the size of the IP and TCP headers, without options.
  size_t header_size() const {
    return (remote.is_v4() ? sizeof(wire::Ipv4Header) : sizeof(wire::Ipv6Header)) + sizeof(Header);
  }

  bool operator==(const Endpoints&) const = default;

  template <typename H>
  friend H AbslHashValue(H state, const Endpoints& ends) {
    return H::combine_contiguous(std::move(state), AsBytes(ends).data(), sizeof ends);
  }
};
static_assert(std::has_unique_object_representations_v<Endpoints>);

struct Segment {
  uint32_t seq = 0;
  uint32_t ack = 0;
  uint8_t flags = 0;
  uint16_t window = 0;

  std::optional<uint16_t> mss;
  std::optional<uint8_t> window_scale;
  bool sack_permitted = false;
  std::optional<Timestamps> timestamps;
  SackBlocks sack;

  Bytes payload;  // Only ParseSegment sets this.

  bool has(uint8_t any_of) const { return (flags & any_of) != 0; }
  // Returns SEG.LEN.
  uint32_t length() const { return static_cast<uint32_t>(payload.size()) + has(kSyn) + has(kFin); }
  size_t options_size() const;
};

// Returns a segment's four-tuple without validating it, or nothing if the segment is too short.
std::optional<Endpoints> PeekEndpoints(const wire::Datagram& ip);

// Parses a datagram, and verifies its checksum unless a NIC has. `out` must be default-constructed.
Drop ParseSegment(Bytes datagram, Endpoints& ends, Segment& out, bool l4_checksum_verified = false);

// Fills in the headers of `datagram`, which has its final length and ends with its payload. The
// TCP checksum is left zero if a NIC will fill it in.
void EmitSegment(const Endpoints& ends, uint8_t traffic_class, const Segment& segment,
                 MutableBytes datagram, bool checksum_offloaded = false);

// Returns the checksum (RFC 1071) of a segment and its pseudo-header. It is zero for a valid one.
uint16_t Checksum(const Endpoints& ends, Bytes segment);

}  // namespace verbsd::tcp
