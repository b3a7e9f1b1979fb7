#include <algorithm>

#include <gtest/gtest.h>

#include "protocol/wire/icrc.h"
#include "protocol/wire/identifiers.h"
#include "protocol/wire/packet.h"
#include "protocol/wire/udp_ip.h"
#include "tests/harness/captures.h"

namespace verbsd::wire {
namespace {

using namespace std::chrono_literals;
using Buffer = std::vector<uint8_t>;

const Flow kFlow{IpAddress::FromV4({192, 0, 2, 1}), IpAddress::FromV4({192, 0, 2, 2})};

Bytes UdpPayloadOf(Bytes datagram) { return datagram.subspan(datagram[0] >> 4 == 4 ? 28 : 48); }
bool VerifyIcrc(Bytes datagram) { return Icrc(datagram).Verify(UdpPayloadOf(datagram)); }
bool VerifyIcrcOfAnyIdentification(Bytes datagram) {
  return Icrc(datagram).FindIdentification(UdpPayloadOf(datagram), 0).has_value();
}

Drop Check(Bytes bytes, Datagram& datagram, Packet& packet) {
  if (const Drop drop = ParseDatagram(bytes, datagram)) return drop;
  if (const Drop drop = ParsePacket(datagram.payload, packet)) return drop;
  return VerifyIcrc(datagram.whole) ? Drop{} : PortCounter::kDropBadIcrc;
}

Drop Check(Bytes bytes) {
  Datagram datagram;
  Packet packet;
  return Check(bytes, datagram, packet);
}

TEST(Captures, EveryRocePacketParsesAndPassesTheIcrcCheck) {
  const auto datagrams = CapturedDatagrams("roce-");
  ASSERT_EQ(datagrams.size(), 211);
  for (const Buffer& datagram : datagrams) EXPECT_EQ(Check(datagram), Drop());
}

TEST(Captures, EmittingWhatWasParsedGivesTheSameBytes) {
  for (const Buffer& captured : CapturedDatagrams("roce-")) {
    Datagram datagram;
    Packet packet;
    ASSERT_FALSE(Check(captured, datagram, packet));
    Buffer ours(PacketSize(packet, packet.payload.size()), 0xee);
    std::ranges::copy(packet.payload, EmitPacket(packet, packet.payload.size(), ours).begin());
    ours[offsetof(Bth, flags)] &= static_cast<uint8_t>(~Bth::kMigrated);  // rxe leaves it clear.
    ASSERT_EQ(ours.size(), datagram.payload.size());
    EXPECT_TRUE(std::equal(ours.begin(), ours.end() - kIcrcSize, datagram.payload.begin()));
  }
}

TEST(Captures, EveryTruncationIsDropped) {
  for (const Buffer& captured : CapturedDatagrams("roce-")) {
    for (size_t size = 0; size < captured.size(); ++size) {
      ASSERT_EQ(Check(Buffer(captured.data(), captured.data() + size)),
                PortCounter::kDropTruncated);
    }
  }
}

TEST(Icrc, IgnoringTheIpv4IdStillChecksEveryOtherField) {
  for (Buffer datagram : CapturedDatagrams("roce-")) {
    const bool v4 = datagram[0] >> 4 == 4;
    for (const size_t at : {4, 5}) datagram[at] ^= v4 ? 0xa5 : 0;
    ASSERT_EQ(VerifyIcrc(datagram), !v4);
    ASSERT_TRUE(VerifyIcrcOfAnyIdentification(datagram));
    for (const size_t at : {size_t{6}, size_t{12}, datagram.size() - 5, datagram.size() - 1}) {
      datagram[at] ^= 0x40;
      EXPECT_FALSE(VerifyIcrcOfAnyIdentification(datagram)) << at;
      datagram[at] ^= 0x40;
    }
  }
}

TEST(Icrc, AnUnknownIpv4IdIsRecoveredAtEverySize) {
  for (size_t size = 44; size <= kMaxMtu + kMaxOverhead; size += 4) {
    Buffer datagram(size, 0x5a);
    EmitDatagramHeaders(kFlow, datagram);
    const Icrc without(datagram);
    const auto identification = static_cast<uint16_t>(size * 251);
    MutableBytes field = MutableBytes(datagram).subspan(offsetof(Ipv4Header, identification));
    Put(field, Be16(identification));
    SealIcrc(datagram);
    for (const uint16_t guess : {uint16_t{1}, identification}) {
      ASSERT_EQ(without.FindIdentification(UdpPayloadOf(datagram), guess), identification) << size;
    }
    without.Seal(MutableBytes(datagram).subspan(kFlow.header_size()), identification);
    ASSERT_TRUE(VerifyIcrc(datagram)) << size;
  }
}

TEST(Ethernet, OnlyIpOutsideAnyVlanHasADatagram) {
  const auto size_after = [](const Buffer& from_the_type) {
    Buffer frame(64);
    std::ranges::copy(from_the_type, frame.begin() + offsetof(EthernetHeader, ether_type));
    return IpDatagramOf(frame).size();
  };
  EXPECT_EQ(size_after({0x08, 0x00}), 50);
  EXPECT_EQ(size_after({0x81, 0x00, 0x60, 0x00, 0x86, 0xdd}), 46);
  EXPECT_EQ(size_after({0x81, 0x00, 0x00, 0x05, 0x08, 0x00}), 0);
  EXPECT_EQ(size_after({0x08, 0x06}), 0);
  EXPECT_TRUE(IpDatagramOf(Buffer(13, 0x08)).empty());
}

TEST(Icrc, IgnoresExactlyTheFieldsThatARouterMayChange) {
  const std::vector<size_t> ipv4{1, 8, 10, 11, 26, 27, 32};
  const std::vector<size_t> ipv6{0, 1, 2, 3, 7, 46, 47, 52};
  for (Buffer datagram : CapturedDatagrams("roce-rc-send")) {
    std::vector<size_t> ignored;
    for (size_t i = 0; i < datagram.size(); ++i) {
      datagram[i] ^= 1;
      if (VerifyIcrc(datagram)) ignored.push_back(i);
      datagram[i] ^= 1;
    }
    ASSERT_EQ(ignored, datagram[0] >> 4 == 4 ? ipv4 : ipv6);
  }
}

Buffer Build(const Packet& packet, size_t payload_size) {
  Buffer datagram(kFlow.header_size() + PacketSize(packet, payload_size));
  EmitPacket(packet, payload_size, MutableBytes(datagram).subspan(kFlow.header_size()));
  EmitDatagramHeaders(kFlow, datagram);
  SealIcrc(datagram);
  return datagram;
}

// The header sizes come from the opcode table of IBTA 9.2.1 and annex A19, not from our table.
TEST(Opcodes, EveryRowHasTheHeadersOfTheSpecification) {
  constexpr int kNo = -1;
  constexpr std::array<int, 32> kRc{0,  0,  0,   4,   0,   4,   16, 0,  0,   4,  16,
                                    20, 16, 4,   0,   4,   4,   4,  12, 28,  28, kNo,
                                    4,  4,  kNo, kNo, kNo, kNo, 20, 16, kNo, kNo};
  for (unsigned code = 0; code < 256; ++code) {
    int expected = kNo;
    if (code < 0x2c) expected = kRc[code % 32];
    if (code == 0x64 || code == 0x65) expected = 8 + kRc[code % 32];
    if (code == 0x81) expected = 0;
    // XRC's requests have an XRCETH (annex A14).
    if (code >= 0xa0 && code <= 0xb7 && kRc[code % 32] != kNo) {
      expected = kRc[code % 32] + (code >= 0xad && code <= 0xb2 ? 0 : 4);
    }
    // The bulk leg's opcodes come from docs/bulk-leg.md.
    if (code >> 5 == 6 && code != 0xd1 && kRc[code % 32] != kNo) expected = 4 + kRc[code % 32];
    if (code == 0xd8) expected = 16;
    if (code == 0xd9) expected = 4;

    const Packet packet{.service = static_cast<Service>(code >> 5),
                        .opcode = static_cast<Opcode>(code % 32)};
    EXPECT_EQ(Check(Build(packet, 0)), expected == kNo ? Drop{PortCounter::kDropBadOpcode} : Drop{})
        << code;
    if (expected != kNo) {
      EXPECT_EQ(PacketSize(packet, 0), sizeof(Bth) + expected + kIcrcSize) << code;
    }
  }
}

TEST(Packet, EachKindOfCorruptionHasItsOwnDropReason) {
  const auto damaged = [](size_t at, uint8_t value) {
    Buffer datagram = Build({.opcode = Opcode::kSendOnly}, 0);
    datagram[at] = value;
    return Check(datagram);
  };
  EXPECT_EQ(damaged(0, 0x46), PortCounter::kDropBadIpHeader);
  EXPECT_EQ(damaged(8, 1), PortCounter::kDropBadIpHeader);
  EXPECT_EQ(damaged(23, 0), PortCounter::kDropNotRoce);
  EXPECT_EQ(damaged(25, 0), PortCounter::kDropBadLength);
  EXPECT_EQ(damaged(28, 0x0a), PortCounter::kDropTruncated) << "a WRITE with no RETH";
  EXPECT_EQ(damaged(29, 0x30), PortCounter::kDropTruncated) << "padding with no payload";
  EXPECT_EQ(damaged(29, 0x01), PortCounter::kDropBadVersion);
  EXPECT_EQ(damaged(31, 0x01), PortCounter::kDropBadPkey);
  EXPECT_EQ(damaged(39, 0x01), PortCounter::kDropBadIcrc);
  EXPECT_EQ(Check(Build({.opcode = Opcode::kAcknowledge}, 4)), PortCounter::kDropBadLength);
  EXPECT_EQ(Check(Build({.opcode = Opcode::kSendOnly}, kMaxMtu + 1)), PortCounter::kDropBadLength);
}

TEST(Packet, PaddingAddedByTheLinkIsIgnored) {
  Buffer datagram = Build({.opcode = Opcode::kSendOnly}, 0);
  datagram.resize(datagram.size() + 2);
  EXPECT_EQ(Check(datagram), Drop());
}

static_assert(!std::is_convertible_v<Psn, int64_t> && !std::is_convertible_v<int64_t, Psn>);
static_assert(Psn(7) - Psn(5) == 2 && Psn(5) + 2 == Psn(7) && Psn(-1) < Psn(0));

TEST(Psn, IsRestoredAcrossTheWrap) {
  EXPECT_EQ(RestorePsn(2, Psn(0xfffffe)), Psn(0x1000002));
  EXPECT_EQ(RestorePsn(0xfffffe, Psn(0x1000002)), Psn(0xfffffe));
  EXPECT_EQ(RestorePsn(0xffffff, Psn(0)), Psn(-1));
  EXPECT_EQ(RestorePsn(0x7fffff, Psn(0)), Psn(0x7fffff));
  EXPECT_EQ(RestorePsn(0x800000, Psn(0)), Psn(-0x800000));
}

TEST(Aeth, RnrWaitsFollowTheTable) {
  const auto wait = [](uint8_t code) { return Aeth{Aeth::RnrNak(code)}.rnr_wait(); };
  EXPECT_EQ(wait(0), 655'360us);
  EXPECT_EQ(wait(1), 10us);
  EXPECT_EQ(wait(2), 20us);
  EXPECT_EQ(wait(3), 30us);
  EXPECT_EQ(wait(12), 640us);
  EXPECT_EQ(wait(13), 960us);
  EXPECT_EQ(wait(31), 491'520us);
}

}  // namespace
}  // namespace verbsd::wire
