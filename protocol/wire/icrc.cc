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
uint32_t CrcOfHeaders(Bytes headers) {
  struct {
    Be64 absent_lrh = ~uint64_t{0};
    IpHeader ip;
    UdpHeader udp;
  } masked{.ip = Take<IpHeader>(headers), .udp = Take<UdpHeader>(headers)};
  Mask(masked.ip);
  masked.udp.checksum = 0xffff;
  return crc32_gzip_refl(0, AsBytes(masked).data(), sizeof masked);
}

bool IsIpv4(Bytes headers) { return headers[0] >> 4 == 4; }

// These are polynomials modulo the CRC's, in the CRC register's bit order: the top bit is x^0.
constexpr uint32_t kPolynomial = 0xedb88320;
constexpr uint32_t kOne = 0x80000000;

constexpr uint32_t Multiply(uint32_t a, uint32_t b) {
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

// Returns the effect on the register of each value of a byte that is then multiplied by `factor`.
constexpr std::array<uint32_t, 256> ByteTable(unsigned bit, uint32_t factor) {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) table[byte] = Multiply(byte << bit, factor);
  return table;
}

// The identification starts the second word of an IPv4 header, so the register shifts this many
// words between there and the UDP payload.
constexpr size_t kWordsFromIdentification = (sizeof(Ipv4Header) + sizeof(UdpHeader)) / 4 - 1;
constexpr uint32_t kToPayload = [] {
  uint32_t value = kOne;
  for (size_t i = 0; i < 32 * kWordsFromIdentification; ++i) value = Multiply(value, kOne >> 1);
  return value;
}();
constexpr auto kIdentificationHigh = ByteTable(0, kToPayload);
constexpr auto kIdentificationLow = ByteTable(8, kToPayload);

// The congestion bits start the second word of the BTH. They count as all ones too, and this table
// moves the difference to the start of the payload, which can then be read in place.
constexpr auto kCongestion = ByteTable(0, kRewind[1]);

}  // namespace

Icrc::Icrc(Bytes headers)
    : of_headers_(IsIpv4(headers) ? CrcOfHeaders<Ipv4Header>(headers)
                                  : CrcOfHeaders<Ipv6Header>(headers)),
      v4_(IsIpv4(headers)) {}

uint32_t Icrc::Compute(Bytes payload, uint16_t identification) const {
  uint32_t crc = of_headers_ ^ kCongestion[payload[offsetof(Bth, congestion)] ^ 0xff];
  if (v4_) {
    crc ^= kIdentificationHigh[identification >> 8] ^ kIdentificationLow[identification & 0xff];
  }
  return crc32_gzip_refl(crc, payload.data(), payload.size() - kIcrcSize);
}

// Unlike the other fields, the ICRC is sent low byte first.
void Icrc::Seal(MutableBytes payload, uint16_t identification) const {
  MutableBytes field = payload.last(kIcrcSize);
  Put(field, htole32(Compute(payload, identification)));
}

uint32_t Icrc::Syndrome(Bytes payload, uint16_t identification) const {
  Bytes field = payload.last(kIcrcSize);
  return le32toh(Take<uint32_t>(field)) ^ Compute(payload, identification);
}

// The two ICRCs differ by the CRC of the difference between the datagrams. Shifting that back to
// the word that starts with the identification gives the difference itself.
std::optional<uint16_t> Icrc::FindIdentification(Bytes payload, uint16_t guess) const {
  const uint32_t syndrome = Syndrome(payload, guess);
  if (syndrome == 0) return guess;
  const size_t words = kWordsFromIdentification + (payload.size() - kIcrcSize) / 4;
  if (!v4_ || words >= kRewind.size()) return std::nullopt;
  const uint32_t difference = Multiply(syndrome, kRewind[words]);
  if (difference > UINT16_MAX) return std::nullopt;
  return static_cast<uint16_t>(guess ^ (difference << 8 | difference >> 8));
}

void SealIcrc(MutableBytes datagram) {
  const size_t ip_size = IsIpv4(datagram) ? sizeof(Ipv4Header) : sizeof(Ipv6Header);
  Icrc(datagram).Seal(datagram.subspan(ip_size + sizeof(UdpHeader)));
}

}  // namespace verbsd::wire
