#include "protocol/wire/port_mapping.h"

#include "protocol/wire/big_endian.h"

namespace verbsd::wire {
namespace {

// An IPv4 address fills the first four bytes. iwpmd leaves the rest uninitialised.
using MapperAddress = std::array<uint8_t, 16>;

struct MapperHeader {
  static constexpr uint8_t kVersionMask = 0xc0, kTypeShift = 4, kIpVersionMask = 0x0f;

  uint8_t kind = 0;  // The protocol's version, which is 0, the type, and the IP version.
  uint8_t lifetime = 0;
  Be16
      mapped_connecting_port;  // Only a Request has this, and that port's address after the header.
  Be16 accepting_port;
  Be16 connecting_port;
  Be64 handle;
  MapperAddress connecting{};
  MapperAddress accepting{};
};
static_assert(sizeof(MapperHeader) + sizeof(MapperAddress) == PortMapping::kMaxSize);

MapperAddress ToMapperAddress(const IpAddress& ip) {
  if (!ip.is_v4()) return ip.bytes;
  MapperAddress address{};
  std::ranges::copy(ip.v4(), address.begin());
  return address;
}

}  // namespace

std::optional<PortMapping> ParsePortMapping(Bytes datagram) {
  if (datagram.size() != sizeof(MapperHeader) && datagram.size() != PortMapping::kMaxSize) {
    return std::nullopt;
  }
  const auto header = Take<MapperHeader>(datagram);
  const unsigned ip_version = header.kind & MapperHeader::kIpVersionMask;
  if ((header.kind & MapperHeader::kVersionMask) != 0 || (ip_version != 4 && ip_version != 6)) {
    return std::nullopt;
  }
  const auto to_ip = [&](const MapperAddress& bytes) {
    return ip_version == 4 ? IpAddress::FromV4({bytes[0], bytes[1], bytes[2], bytes[3]})
                           : IpAddress{bytes};
  };
  const PortMapping mapping{
      .type = static_cast<PortMapping::Type>(header.kind >> MapperHeader::kTypeShift),
      .handle = header.handle,
      .connecting = to_ip(header.connecting),
      .accepting = to_ip(header.accepting),
      .connecting_port = header.connecting_port,
      .accepting_port = header.accepting_port};
  if (mapping.connecting.is_v4() != mapping.accepting.is_v4()) return std::nullopt;
  return mapping;
}

// Our own ports are never mapped, so a Request names the connecting end twice.
std::vector<uint8_t> EmitPortMapping(const PortMapping& mapping) {
  const bool is_request = mapping.type == PortMapping::Type::kRequest;
  const unsigned ip_version = mapping.accepting.is_v4() ? 4 : 6;
  const auto type = static_cast<unsigned>(mapping.type);
  const MapperHeader header{
      .kind = static_cast<uint8_t>(type << MapperHeader::kTypeShift | ip_version),
      .mapped_connecting_port = is_request ? mapping.connecting_port : uint16_t{0},
      .accepting_port = mapping.accepting_port,
      .connecting_port = mapping.connecting_port,
      .handle = mapping.handle,
      .connecting = ToMapperAddress(mapping.connecting),
      .accepting = ToMapperAddress(mapping.accepting)};
  std::vector<uint8_t> datagram;
  Append(datagram, AsBytes(header));
  if (is_request) Append(datagram, header.connecting);
  return datagram;
}

}  // namespace verbsd::wire
