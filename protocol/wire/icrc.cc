#include "protocol/wire/icrc.h"

#include <endian.h>
#include <isa-l/crc.h>

#include <array>

#include "protocol/wire/bth.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::wire {
namespace {

// The fields that a switch or router may change count as all ones.
void Mask(Ipv4Header& ip) {
  ip.type_of_service = 0xff;
  ip.time_to_live = 0xff;
  ip.checksum = 0xffff;
}

void Mask(Ipv6Header& ip) {
  ip.version_class_and_label = ip.version_class_and_label | 0x0fffffff;
  ip.hop_limit = 0xff;
}

template <typename IpHeader>
uint32_t Compute(Bytes covered) {
  struct {
    Be64 absent_lrh = ~uint64_t{0};
    IpHeader ip;
    UdpHeader udp;
    Bth bth;
  } masked{
      .ip = Take<IpHeader>(covered), .udp = Take<UdpHeader>(covered), .bth = Take<Bth>(covered)};
  Mask(masked.ip);
  masked.udp.checksum = 0xffff;
  masked.bth.congestion = 0xff;
  const uint32_t crc = crc32_gzip_refl(0, AsBytes(masked).data(), sizeof masked);
  return crc32_gzip_refl(crc, covered.data(), covered.size());
}

// Unlike every other field, it goes low byte first.
uint32_t WireIcrc(Bytes datagram) {
  const Bytes covered = datagram.first(datagram.size() - kIcrcSize);
  return htole32(datagram[0] >> 4 == 4 ? Compute<Ipv4Header>(covered)
                                       : Compute<Ipv6Header>(covered));
}

}  // namespace

void SealIcrc(MutableBytes datagram) {
  MutableBytes field = datagram.last(kIcrcSize);
  Put(field, WireIcrc(datagram));
}

bool VerifyIcrc(Bytes datagram) {
  Bytes field = datagram.last(kIcrcSize);
  return Take<uint32_t>(field) == WireIcrc(datagram);
}

}  // namespace verbsd::wire
