#include <map>

#include <gmock/gmock.h>

#include "protocol/iwarp/sequence_check.h"
#include "protocol/iwarp/startup.h"
#include "protocol/verbs/address_space.h"
#include "tests/harness/captures.h"
#include "tests/harness/sim/network.h"

// MPA, DDP and RDMAP formats, against RFC 5044's examples and streams of Linux's siw.
namespace verbsd::sim {
namespace {

using wire::Fpdu;
using wire::RdmapOpcode;
using wire::TermError;

Buffer spare(wire::kMaxFpduSize);  // ParseFpdu joins a ULPDU here if markers split it.

Buffer Framed(wire::Framing framing, uint64_t position, Bytes ulpdu) {
  Buffer out(wire::kMaxFpduSize, 0xee);
  std::ranges::copy(ulpdu, &out[wire::kFpduHeaderSize]);
  out.resize(wire::SealFpdu(framing, position, ulpdu.size(), out));
  return out;
}

TEST(Mpa, FramesTheTwoExamplesOfRfc5044) {
  const auto send = [](uint32_t msn) {
    Buffer ulpdu(42);
    wire::EmitSegmentHeader({.opcode = RdmapOpcode::kSend, .msn = msn}, ulpdu);
    return ulpdu;
  };
  const auto with = [](Buffer start, size_t size, const Buffer& crc) {
    start.resize(size);
    Append(start, crc);
    return start;
  };
  const Buffer first = with({0, 0, 0, 0, 0, 0x2a, 0x41, 0x43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1},
                            48, {0x52, 0x23, 0x99, 0x83});
  const Buffer second =
      with({0, 0x2a, 0x41, 0x43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0x14}, 48,
           {0x84, 0x92, 0x58, 0x98});
  EXPECT_EQ(Framed({true, true}, 0, send(1)), first);
  EXPECT_EQ(Framed({true, true}, 492, send(2)), second);
  EXPECT_TRUE(std::ranges::equal(wire::ParseFpdu({true, true}, 0, first, spare).ulpdu, send(1)));
  EXPECT_TRUE(std::ranges::equal(wire::ParseFpdu({true, true}, 492, second, spare).ulpdu, send(2)));
}

TEST(Mpa, AnyUlpduRoundTripsAtAnyPositionAndFitsItsSegment) {
  Rng rng(1);
  for (int round = 0; round < 3000; ++round) {
    const wire::Framing framing{true, rng.Chance(0.8)};
    const uint64_t position = rng.Between(0, 300) * 4;
    const size_t segment = rng.Chance(0.02) ? 65535 : rng.Between(150, 1600);
    Buffer ulpdu(wire::MaxUlpduSize(framing, segment) - (round % 2) * rng.Between(0, 128));
    std::ranges::generate(ulpdu, [&] { return rng.Bits(); });
    Buffer framed = Framed(framing, position, ulpdu);
    ASSERT_LE(framed.size(), segment);
    const Fpdu fpdu = wire::ParseFpdu(framing, position, framed, spare);
    ASSERT_EQ(fpdu.size, framed.size());
    ASSERT_TRUE(std::ranges::equal(fpdu.ulpdu, ulpdu));

    const size_t at = rng.Between(0, static_cast<uint32_t>(framed.size() - 1));
    ASSERT_EQ(wire::ParseFpdu(framing, position, Bytes(framed).first(at), spare).status,
              Fpdu::Status::kIncomplete);
    framed[at] ^= 4;
    ASSERT_NE(wire::ParseFpdu(framing, position, framed, spare).status, Fpdu::Status::kGood);
  }
}

TEST(Atomics, MasksWorkAsRfc7306Says) {
  using Atomic = verbs::AtomicOperation;
  EXPECT_EQ((Atomic{.operand = 0x0101}.Apply(0xffff)), 0x10100);
  EXPECT_EQ((Atomic{.operand = 0x0101, .field_ends = 0x8080}.Apply(0x7fff)), 0x8000);
  const Atomic swap{.compare = 0x12, .operand = 0xabcd, .compare_mask = 0xff, .swap_mask = 0xff00};
  EXPECT_EQ(swap.Apply(0x773412), 0x77ab12);
  EXPECT_EQ(swap.Apply(0x773413), 0x773413);
}

// Plays back one direction of a capture.
class Replay final : public ByteStream {
 public:
  size_t Read(MutableBytes out) override {
    const size_t count = std::min(out.size(), bytes.size());
    std::copy_n(bytes.begin(), count, out.begin());
    DropFront(bytes, count);
    return count;
  }
  size_t Write(Bytes written) override { return written.size(); }
  void Shutdown() override {}
  void Abort() override {}
  Condition condition() const override { return Condition::kOpen; }
  int error() const override { return 0; }
  size_t segment_size() const override { return 0; }

  Buffer bytes;
};

struct Decoded {
  std::optional<RdmapOpcode> rtr;
  std::map<RdmapOpcode, int> messages;
  std::optional<TermError> error;
  std::optional<RdmapOpcode> culprit;
};

Decoded Decode(const std::string& name) {
  std::array<Replay, 2> from;  // The client comes first, then the server.
  for (const Buffer& datagram : CapturedDatagrams("iwarp-" + name + ".pcap")) {
    constexpr size_t kIp = sizeof(wire::Ipv4Header), kLastOfSource = 15, kDataOffset = 12;
    Append(from[datagram[kLastOfSource] - 1].bytes,
           Bytes(datagram).subspan(kIp + (datagram[kIp + kDataOffset] >> 4) * 4));
  }
  iwarp::Startup responder(from[0], {.crc = false}), initiator(from[1], {.crc = false}, {});
  EXPECT_EQ(responder.Poll(), iwarp::Startup::State::kRequested);
  EXPECT_EQ(initiator.Poll(), iwarp::Startup::State::kAccepted);
  const iwarp::NegotiatedParams agreement = initiator.Negotiated();
  EXPECT_EQ(agreement.receiving.crc, name != "rping");

  Decoded decoded{agreement.rtr};
  for (const Replay& direction : from) {
    iwarp::SequenceCheck sequence(false);
    for (Bytes rest = direction.bytes; !rest.empty();) {
      const Fpdu fpdu = wire::ParseFpdu(agreement.receiving, 0, rest, spare);
      const wire::Segment segment = wire::ParseSegment(fpdu.ulpdu).value();
      EXPECT_FALSE(sequence.CheckDdp(segment));
      EXPECT_FALSE(sequence.CheckRdmap(segment));
      sequence.Advance(segment);
      decoded.messages[segment.opcode] += segment.last;
      if (segment.opcode == RdmapOpcode::kTerminate) {
        const wire::Terminate terminate = wire::ParseTerminate(segment.payload);
        decoded.error = terminate.error;
        decoded.culprit = terminate.segment.value().opcode;
      }
      rest = rest.subspan(fpdu.size);
    }
  }
  return decoded;
}

TEST(SiwCaptures, EveryStreamDecodes) {
  using enum RdmapOpcode;
  for (const std::string name : {"rping", "rping-crc", "rping-crc-4000", "rping-p2p"}) {
    const Decoded decoded = Decode(name);
    const bool p2p = name == "rping-p2p";
    EXPECT_EQ(decoded.rtr, p2p ? std::optional(kWrite) : std::nullopt);
    EXPECT_EQ(decoded.messages,
              (std::map<RdmapOpcode, int>{
                  {kWrite, 2 + p2p}, {kReadRequest, 2}, {kReadResponse, 2}, {kSend, 8}}));
  }
  EXPECT_EQ(Decode("mpa1-send").messages, (std::map<RdmapOpcode, int>{{kSend, 1}}));
}

TEST(SiwCaptures, ItsTerminatesAreUnderstood) {
  const auto cause = [](const char* name) {
    const Decoded decoded = Decode(name);
    return std::pair(decoded.error.value(), decoded.culprit.value());
  };
  EXPECT_EQ(cause("terminate-write"),
            std::pair(TermError::kTaggedInvalidStag, RdmapOpcode::kWrite));
  EXPECT_EQ(cause("terminate-read"),
            std::pair(TermError::kRdmapInvalidStag, RdmapOpcode::kReadRequest));
  EXPECT_EQ(cause("terminate-no-recv"),
            std::pair(TermError::kUntaggedNoBuffer, RdmapOpcode::kSend));
}

}  // namespace
}  // namespace verbsd::sim
