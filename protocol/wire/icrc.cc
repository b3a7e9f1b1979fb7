#include "protocol/wire/icrc.h"

#include <endian.h>
#include <isa-l/crc.h>

#include <array>

#include "protocol/wire/bth.h"
#include "protocol/wire/packet.h"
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

// Unlike the other fields, the ICRC is sent low byte first.
uint32_t WireIcrc(Bytes datagram) {
  const Bytes covered = datagram.first(datagram.size() - kIcrcSize);
  return htole32(datagram[0] >> 4 == 4 ? Compute<Ipv4Header>(covered)
                                       : Compute<Ipv6Header>(covered));
}

// These are polynomials modulo the CRC's, in the CRC register's bit order: the top bit is x^0.
constexpr uint32_t kPolynomial = 0xedb88320;
constexpr uint32_t kOne = 0x80000000;

uint32_t Multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    product ^= a & kOne ? b : 0;
    b = b >> 1 ^ (b & 1 ? kPolynomial : 0);
  }
  return product;
}

// Entry n is x^(-32n). Multiplying by it undoes shifting n words through the register.
constexpr auto kRewind = [] {
  std::array<uint32_t, (kMaxMtu + 2 * kMaxOverhead) / 4> table{};
  uint32_t value = kOne;
  for (uint32_t& entry : table) {
    entry = value;
    for (int i = 0; i < 32; ++i) value = value & kOne ? (value ^ kPolynomial) << 1 | 1 : value << 1;
  }
  return table;
}();

}  // namespace

void SealIcrc(MutableBytes datagram) {
  MutableBytes field = datagram.last(kIcrcSize);
  Put(field, WireIcrc(datagram));
}

bool VerifyIcrc(Bytes datagram) {
  Bytes field = datagram.last(kIcrcSize);
  return Take<uint32_t>(field) == WireIcrc(datagram);
}

// A CRC is linear, so the two ICRCs differ by the CRC of the difference between the datagrams.
// Shifting that back to the word that starts with the identification gives the difference itself.
bool VerifyIcrcOfAnyIdentification(Bytes datagram) {
  Bytes field = datagram.last(kIcrcSize);
  const uint32_t syndrome = le32toh(Take<uint32_t>(field) ^ WireIcrc(datagram));
  if (syndrome == 0 || datagram[0] >> 4 != 4) return syndrome == 0;
  const size_t words = (datagram.size() - kIcrcSize - offsetof(Ipv4Header, identification)) / 4;
  return Multiply(syndrome, kRewind[words]) <= UINT16_MAX;
}

}  // namespace verbsd::wire
