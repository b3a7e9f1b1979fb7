#include <numeric>

#include <boost/algorithm/hex.hpp>

#include "protocol/tcp/siphash.h"
#include "tests/harness/sim/tcp/script.h"

namespace verbsd::tcp {
namespace {

Buffer FromHex(const char* hex) {
  Buffer bytes;
  boost::algorithm::unhex(hex, std::back_inserter(bytes));
  return bytes;
}

// Both were made by scapy.
const Buffer kSynV4 = FromHex(
    "4500003c000040004006b6b8c0000202c0000201"
    "13880fa00102030400000000a002faf0a1d60000020405b40402080a000000070000000001030307");
const Buffer kDataV6 = FromHex(
    "60000000002f064020010db800000000000000000000000220010db8000000000000000000000001"
    "13880fa00000000100000002b0180003ee7d00000101080a00000004000000050101050a00000006000000076f646"
    "4");

const Endpoints kEnds{sim::kAddressA, sim::kAddressB, 4000, 5000};

Drop Parse(Bytes datagram) {
  Endpoints ends;
  Segment segment;
  return ParseSegment(datagram, ends, segment);
}

// Returns kSynV4 with `bytes` written at `offset` in its TCP header, and a correct checksum.
Buffer PatchedSyn(size_t offset, const Buffer& bytes) {
  Buffer datagram = kSynV4;
  const MutableBytes tcp = MutableBytes(datagram).subspan(sizeof(wire::Ipv4Header));
  std::ranges::copy(bytes, tcp.subspan(offset).begin());
  MutableBytes field = tcp.subspan(offsetof(Header, checksum));
  field[0] = field[1] = 0;
  Put(field, wire::Be16(Checksum(kEnds, tcp)));
  return datagram;
}

TEST(TcpSegment, ASynsOptionsAreRead) {
  Endpoints ends;
  Segment syn;
  ASSERT_FALSE(ParseSegment(kSynV4, ends, syn));
  EXPECT_EQ(ends, kEnds);
  EXPECT_EQ(syn.seq, 0x01020304);
  EXPECT_EQ(syn.length(), 1);
  EXPECT_EQ(syn.window, 64240);
  EXPECT_EQ(syn.mss, 1460);
  EXPECT_EQ(syn.window_scale, 7);
  EXPECT_TRUE(syn.sack_permitted);
  EXPECT_EQ(syn.timestamps->value, 7U);
}

TEST(TcpSegment, WhatIsParsedIsEmittedTheSame) {
  Endpoints ends;
  Segment segment;
  Buffer padded = kDataV6;
  padded.push_back(0xff);
  ASSERT_FALSE(ParseSegment(padded, ends, segment));
  EXPECT_EQ(segment.payload.size(), 3);
  EXPECT_EQ(segment.sack.size(), 1);
  EXPECT_EQ(DatagramTo(ends, segment, segment.payload), kDataV6);
}

TEST(TcpSegment, TheChecksumIsRightAtEveryLengthAndAlignment) {
  for (const Buffer& bytes : {Pattern(0, 9001), Buffer(9001, 0xff)}) {
    for (size_t size = 0; size < 9000; size += size < 200 ? 1 : 199) {
      const Bytes segment = Bytes(bytes).subspan(size / 2 % 2, size);
      uint64_t sum = 0xc000 + 0x0201 + 0xc000 + 0x0202 + kIpProtocol + size;
      for (size_t i = 0; i < size; ++i) sum += segment[i] << (i % 2 == 0 ? 8 : 0);
      ASSERT_EQ(Checksum(kEnds, segment), 0xfffe - (sum - 1) % 0xffff) << size;
    }
  }
}

TEST(TcpSegment, TheChecksumCanBeLeftToANic) {
  Buffer datagram(kEnds.header_size());
  EmitSegment(kEnds, 0, {.flags = kAck}, datagram, true);
  Bytes header = Bytes(datagram).last(sizeof(Header));
  EXPECT_EQ(Take<Header>(header).checksum, 0);
  Endpoints ends;
  Segment segment;
  EXPECT_EQ(ParseSegment(datagram, ends, segment, true), Drop());
}

TEST(TcpSegment, EachFaultHasItsCounter) {
  for (size_t size = 0; size < kSynV4.size(); ++size) {
    EXPECT_EQ(Parse(Bytes(kSynV4).first(size)), kDropTruncated);
  }
  Buffer flipped = kDataV6;
  flipped.back() ^= 1;
  EXPECT_EQ(Parse(flipped), kDropTcpChecksum);

  EXPECT_EQ(Parse(PatchedSyn(0, {0, 0})), kDropTcpHeader) << "from port 0";
  EXPECT_EQ(Parse(PatchedSyn(12, {0x40})), kDropTcpHeader) << "data inside the header";
  EXPECT_EQ(Parse(PatchedSyn(12, {0xf0})), kDropTruncated) << "data past the end";
  EXPECT_EQ(Parse(PatchedSyn(13, {kSyn | kFin})), kDropTcpHeader);
  EXPECT_EQ(Parse(PatchedSyn(20, {99, 0})), kDropTcpHeader) << "an option that never ends";
  EXPECT_EQ(Parse(PatchedSyn(20, {99, 21})), kDropTcpHeader) << "an option past the header";
  EXPECT_EQ(Parse(PatchedSyn(20, {2, 6})), kDropTcpHeader) << "an MSS of four bytes";
  EXPECT_EQ(Parse(PatchedSyn(20, {5, 6})), kDropTcpHeader) << "half a SACK block";
  EXPECT_EQ(Parse(PatchedSyn(37, {1, 1, 3})), kDropTcpHeader) << "a kind with no length";
  EXPECT_EQ(Parse(PatchedSyn(20, {99, 4})), Drop()) << "an unknown option is skipped";

  Endpoints group = kEnds;
  group.remote = wire::IpAddress::FromV4({224, 0, 0, 1});
  EXPECT_EQ(Parse(DatagramTo(group, {.flags = kSyn})), kDropBadIpHeader);
}

TEST(TcpSegment, SipHashMatchesTheTestVectorOfItsPaper) {
  Buffer message(15);
  std::iota(message.begin(), message.end(), 0);
  EXPECT_EQ(SipHash({0x0706050403020100, 0x0f0e0d0c0b0a0908}, message), 0xa129ca6149be45e5);
}

}  // namespace
}  // namespace verbsd::tcp
