#include "protocol/tcp/segment.h"

#include <algorithm>

namespace verbsd::tcp {
namespace {

using wire::Be16;

enum Kind : uint8_t {
  kEndOfList = 0,
  kNoOperation = 1,
  kMss = 2,
  kWindowScale = 3,
  kSackPermitted = 4,
  kSack = 5,
  kTimestamps = 8,
};

// Returns false if a known option has the wrong length.
bool ParseOption(uint8_t kind, Bytes value, Segment& out) {
  switch (kind) {
    case kMss:
      if (value.size() != sizeof(Be16)) return false;
      out.mss = Take<Be16>(value);
      return true;
    case kWindowScale:
      if (value.size() != 1) return false;
      out.window_scale = value[0];
      return true;
    case kSackPermitted:
      out.sack_permitted = true;
      return value.empty();
    case kSack:
      // The header has no room for a fifth block, even in a second option.
      while (value.size() >= sizeof(SackBlock)) out.sack.push_back(Take<SackBlock>(value));
      return value.empty();
    case kTimestamps:
      if (value.size() != sizeof(Timestamps)) return false;
      out.timestamps = Take<Timestamps>(value);
      return true;
    default:
      return true;
  }
}

bool ParseOptions(Bytes in, Segment& out) {
  while (!in.empty() && in[0] != kEndOfList) {
    size_t length = 1;
    if (in[0] != kNoOperation) {
      length = in.size() < 2 ? 0 : in[1];
      if (length < 2 || length > in.size()) return false;
      if (!ParseOption(in[0], in.subspan(2, length - 2), out)) return false;
    }
    in = in.subspan(length);
  }
  return true;
}

// Precedes the option with NOPs to fill whole words.
void PutOption(MutableBytes& out, Kind kind, Bytes value) {
  const size_t length = 2 + value.size();
  for (size_t padded = length; padded % 4 != 0; ++padded) Put(out, kNoOperation);
  Put(out, kind);
  Put(out, static_cast<uint8_t>(length));
  std::ranges::copy(value, out.begin());
  out = out.subspan(value.size());
}

// Sums 32-bit words in host order, which folds to the same checksum (RFC 1071 2).
uint64_t SumWords(Bytes in) {
  // Each lane adds two words at once. A separate sum of the high words recovers the carries.
  using Lanes = uint64_t __attribute__((vector_size(16)));
  Lanes both{};
  Lanes high{};
  while (in.size() >= 4 * sizeof(Lanes)) {
    const auto a = Take<Lanes>(in), b = Take<Lanes>(in), c = Take<Lanes>(in), d = Take<Lanes>(in);
    both += (a + b) + (c + d);
    high += ((a >> 32) + (b >> 32)) + ((c >> 32) + (d >> 32));
  }
  const Lanes lanes = both - (high << 32) + high;
  uint64_t sum = lanes[0] + lanes[1];
  while (in.size() >= sizeof(uint32_t)) sum += Take<uint32_t>(in);
  uint32_t last = 0;
  std::ranges::copy(in, AsMutableBytes(last).begin());
  return sum + last;
}

}  // namespace

uint16_t Checksum(const Endpoints& ends, Bytes segment) {
  // A mapped address's prefix adds 0xffff, a ones' complement zero, so this serves IPv4 and IPv6.
  const std::array<Be16, 2> rest{kIpProtocol, static_cast<uint16_t>(segment.size())};
  uint64_t sum = SumWords(ends.local.bytes) + SumWords(ends.remote.bytes) +
                 SumWords(AsBytes(rest)) + SumWords(segment);
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  const auto complement = static_cast<uint16_t>(~sum);
  Bytes in_network_order = AsBytes(complement);
  return Take<Be16>(in_network_order);
}

size_t Segment::options_size() const {
  return (mss ? 4 : 0) + (window_scale ? 4 : 0) + (sack_permitted ? 4 : 0) +
         (timestamps ? kTimestampsSize : 0) +
         (sack.empty() ? 0 : 4 + sack.size() * sizeof(SackBlock));
}

std::optional<Endpoints> PeekEndpoints(const wire::Datagram& ip) {
  if (ip.payload.size() < sizeof(Header)) return std::nullopt;
  Bytes rest = ip.payload;
  const auto header = Take<Header>(rest);
  return Endpoints{ip.flow.destination, ip.flow.source, header.destination_port,
                   header.source_port};
}

Drop ParseSegment(Bytes datagram, Endpoints& ends, Segment& out, bool l4_checksum_verified) {
  wire::Datagram ip;
  if (const Drop drop = wire::ParseIp(datagram, kIpProtocol, ip)) return drop;
  const std::optional<Endpoints> peeked = PeekEndpoints(ip);
  if (!peeked) return PortCounter::kDropTruncated;
  ends = *peeked;
  const Bytes whole = ip.payload;
  Bytes rest = whole;
  const auto header = Take<Header>(rest);
  if (!l4_checksum_verified && Checksum(ends, whole) != 0) return PortCounter::kDropTcpChecksum;

  // No reply could be sent to these addresses (RFC 9293 3.9.2.3).
  if (ends.remote.is_unspecified() || ends.remote.is_multicast() || ends.local.is_multicast() ||
      ends.remote == wire::IpAddress::FromV4({255, 255, 255, 255})) {
    return PortCounter::kDropBadIpHeader;
  }
  const size_t offset = size_t{4} * (header.data_offset >> 4);
  if (offset > whole.size()) return PortCounter::kDropTruncated;
  if (offset < sizeof header || ends.remote_port == 0 ||
      !ParseOptions(rest.first(offset - sizeof header), out)) {
    return PortCounter::kDropTcpHeader;
  }
  out.seq = header.seq;
  out.ack = header.ack;
  out.flags = header.flags;
  out.window = header.window;
  out.payload = whole.subspan(offset);
  if (out.has(kSyn) && out.has(kFin | kRst)) return PortCounter::kDropTcpHeader;
  return {};
}

void EmitSegment(const Endpoints& ends, uint8_t traffic_class, const Segment& segment,
                 MutableBytes datagram, bool checksum_offloaded) {
  wire::PutIpHeader({.source = ends.local,
                     .destination = ends.remote,
                     .traffic_class = traffic_class,
                     .hop_limit = wire::kDefaultHopLimit},
                    kIpProtocol, datagram.size(), datagram);
  MutableBytes out = datagram;
  const size_t words = (sizeof(Header) + segment.options_size()) / 4;
  Put(out, Header{.source_port = ends.local_port,
                  .destination_port = ends.remote_port,
                  .seq = segment.seq,
                  .ack = segment.ack,
                  .data_offset = static_cast<uint8_t>(words << 4),
                  .flags = segment.flags,
                  .window = segment.window});
  if (segment.mss) PutOption(out, kMss, AsBytes(Be16(*segment.mss)));
  if (segment.window_scale) PutOption(out, kWindowScale, AsBytes(*segment.window_scale));
  if (segment.sack_permitted) PutOption(out, kSackPermitted, {});
  if (segment.timestamps) PutOption(out, kTimestamps, AsBytes(*segment.timestamps));
  if (!segment.sack.empty()) {
    PutOption(out, kSack,
              {AsBytes(segment.sack.front()).data(), segment.sack.size() * sizeof(SackBlock)});
  }
  if (checksum_offloaded) return;
  MutableBytes field = datagram.subspan(offsetof(Header, checksum));
  Put(field, Be16(Checksum(ends, datagram)));
}

}  // namespace verbsd::tcp
