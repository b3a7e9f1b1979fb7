#include <gtest/gtest.h>

#include "protocol/wire/ddp.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/fuzz/program.h"
#include "tests/harness/sim/iwarp_rig.h"
#include "tests/harness/sim/refusal.h"

// Fuzzes one iWARP QP, in either role. The input acts as its peer from the first byte of MPA.
namespace verbsd::fuzz {
namespace {

using wire::RdmapOpcode;

// The state of the byte stream between the QP and the input. It outlives the QP's ChannelStream.
struct Channel {
  Buffer to_qp;
  Buffer from_qp;
  size_t read_size = SIZE_MAX;
  size_t write_space = SIZE_MAX;
  size_t segment_size = 0;
  bool preserves_write_boundaries = false;
  ByteStream::Condition at_end = ByteStream::Condition::kOpen;  // What follows `to_qp`.
  bool has_stream = false;
};

class ChannelStream final : public ByteStream {
 public:
  explicit ChannelStream(Channel& channel) : channel_(channel) { channel_.has_stream = true; }
  ~ChannelStream() override { channel_.has_stream = false; }

  size_t Read(MutableBytes out) override {
    if (condition_ != Condition::kOpen) return 0;
    if (channel_.to_qp.empty()) condition_ = channel_.at_end;
    const size_t count = std::min({out.size(), channel_.to_qp.size(), channel_.read_size});
    std::copy_n(channel_.to_qp.begin(), count, out.begin());
    DropFront(channel_.to_qp, count);
    return count;
  }
  size_t Write(Bytes bytes) override {
    EXPECT_FALSE(closed_) << "a write after the close";
    if (channel_.at_end == Condition::kBroken) return 0;
    bytes = bytes.first(std::min(bytes.size(), channel_.write_space));
    channel_.write_space -= bytes.size();
    Append(channel_.from_qp, bytes);
    return bytes.size();
  }
  void Shutdown() override { closed_ = true; }
  void Abort() override { condition_ = channel_.at_end = Condition::kBroken; }
  Condition condition() const override { return condition_; }
  int error() const override { return ECONNRESET; }
  size_t segment_size() const override { return channel_.segment_size; }
  bool preserves_write_boundaries() const override { return channel_.preserves_write_boundaries; }

 private:
  Channel& channel_;
  Condition condition_ = Condition::kOpen;
  bool closed_ = false;
};

// These are too large to allocate for each input.
iwarp::Scratch mpa_scratch;
Buffer mpa_spare(wire::kMaxFpduSize);

class MpaRun {
 public:
  explicit MpaRun(Input& input) : input_(input) {
    const uint8_t bits = input_.Byte();
    end_.options = {.mpa_revision = static_cast<uint8_t>(bits & 1 ? 1 : 2),
                    .crc = !(bits & 2),
                    .markers = (bits & 4) != 0,
                    .peer_to_peer = !(bits & 8),
                    .extensions = !(bits & 16)};
    initiator_ = (bits & 32) != 0;
    channel_.preserves_write_boundaries = (bits & 64) != 0;
    channel_.segment_size = input_.OneOf({1460, 88, 65535, 513});
    end_.terms = {input_.OneOf<uint16_t>({4, 0, 1, 128}), input_.OneOf<uint16_t>({4, 0, 1, 128})};
  }

  // Runs MPA startup, and returns whether it led to a connection.
  bool Start() {
    using enum iwarp::Startup::State;
    auto stream = std::make_unique<ChannelStream>(channel_);
    iwarp::Startup startup = initiator_ ? iwarp::Startup(*stream, end_.options, end_.terms)
                                        : iwarp::Startup(*stream, end_.options);
    SendStartupFrame();
    startup.Poll();
    if (input_.Rarely()) ChangeChannel();
    startup.Poll();
    if (startup.state() == kRequested && input_.Rarely()) startup.Reject({});
    if (startup.state() != kRequested && startup.state() != kAccepted) return false;
    EXPECT_LE(startup.peer_params().private_data.size(), wire::MpaFrameHeader::kMaxPrivateData);
    agreement_ = initiator_ ? startup.Negotiated() : startup.Accept(end_.terms);
    EXPECT_LE(std::max(agreement_.ird, agreement_.ord), verbs::kMaxReadsAndAtomics);
    channel_.from_qp.clear();
    unread_reply_ = agreement_.reply.size();
    end_.qp.Connect(network_.now(), std::move(stream), agreement_);
    return true;
  }

  void Step() {
    // clang-format off
    switch (input_.Below(16)) {
      case 0: case 1: case 2: return Run(ChooseDuration(input_));
      case 3: case 4: case 5: return PostSend();
      case 6:                 return program_.PostReceive();
      case 7:                 return ChangeChannel();
      case 8:                 return ChangeState();
      case 9:                 return program_.ChangeMemory();
      case 10: case 11:       return SendResponse();
      default:                return Forge();
    }
    // clang-format on
  }

  void Finish() {
    Run(std::chrono::milliseconds(1));
    end_.qp.Modify({.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    channel_.read_size = SIZE_MAX;
    for (int i = 0; i < 3; ++i) Run(end_.options.timeout);
    program_.CheckEnd();
    EXPECT_FALSE(channel_.has_stream) << "a failed QP keeps its stream";
    EXPECT_EQ(end_.qp.deadline(), kNever);
  }

 private:
  void SendStartupFrame() {
    using Header = wire::MpaFrameHeader;
    const uint16_t size = input_.Near<uint16_t>(4) % 1024;
    Buffer& frame = channel_.to_qp;
    Append(frame, AsBytes(Header{initiator_ ? Header::kReply : Header::kRequest, input_.Byte(),
                                 input_.Near(end_.options.mpa_revision), size}));
    Append(frame, AsBytes(wire::EnhancedData{input_.Any<uint32_t>() ^ 0x40004}));
    frame.resize(sizeof(Header) + size);
    if (input_.MaybeMutate(frame)) frame.resize(frame.size() - input_.Below(frame.size()));
  }

  void Run(Duration duration) {
    end_.Wake();
    PassTime(network_, duration);
    CheckOutput();
  }

  // Everything that the QP sends must be well formed, whatever it has received.
  void CheckOutput() {
    Bytes rest = channel_.from_qp;
    const size_t reply = std::min(unread_reply_, rest.size());
    unread_reply_ -= reply;
    for (rest = rest.subspan(reply);;) {
      const wire::Fpdu fpdu = wire::ParseFpdu(agreement_.sending, parsed_bytes_, rest, mpa_spare);
      if (fpdu.status == wire::Fpdu::Status::kIncomplete) break;
      ASSERT_EQ(fpdu.status, wire::Fpdu::Status::kGood);
      std::optional<wire::Segment> segment = wire::ParseSegment(fpdu.ulpdu);
      ASSERT_TRUE(segment);
      EXPECT_FALSE(terminated_) << "an FPDU followed the Terminate";
      terminated_ = segment->opcode == RdmapOpcode::kTerminate;
      if (segment->opcode == RdmapOpcode::kReadRequest) {
        reads_.push_back(Take<wire::ReadRequest>(segment->payload));
      } else if (segment->opcode == RdmapOpcode::kAtomicRequest) {
        atomics_.push_back(Take<wire::AtomicRequest>(segment->payload).identifier);
      }
      parsed_bytes_ += fpdu.size;
      rest = rest.subspan(fpdu.size);
    }
    DropFront(channel_.from_qp, channel_.from_qp.size() - rest.size());
  }

  void ChangeChannel() {
    using enum ByteStream::Condition;
    channel_.write_space = input_.OneOf<size_t>({SIZE_MAX, 0, 7, 600, 5000});
    channel_.read_size = input_.OneOf<size_t>({SIZE_MAX, 1, 17, 600});
    if (channel_.at_end == kOpen && input_.Rarely()) {
      channel_.at_end = input_.OneOf({kEnded, kBroken});
    }
  }

  void ChangeState() {
    const ibv_qp_state state = input_.OneOf({IBV_QPS_SQD, IBV_QPS_SQE, IBV_QPS_ERR, IBV_QPS_RESET});
    sim::RefusalOf([&] { end_.qp.Modify({.qp_state = state}, IBV_QP_STATE); });
    if (state != IBV_QPS_RESET) return;
    program_.OnReset();
    end_.qp.Modify({.qp_state = IBV_QPS_INIT}, IBV_QP_STATE);
  }

  void PostSend() {
    using enum verbs::Operation;
    if (!end_.options.extensions) {
      return program_.PostSend(
          {kWrite, kRead, kSend, kSendWithInvalidate, kBindWindow, kLocalInvalidate});
    }
    program_.PostSend({kWrite, kRead, kSend, kSendWithInvalidate, kBindWindow, kLocalInvalidate,
                       kWriteWithImmediate, kCompareSwap, kFetchAdd});
  }

  // Sets a segment's MSN and offset, and frames it. The segment or its FPDU may then be mutated.
  void Send(wire::Segment segment, Bytes payload) {
    if (!segment.tagged) {
      auto& [messages, offset] = queues_[segment.queue];
      segment.msn = messages + 1;
      segment.offset = std::exchange(offset, segment.last ? 0 : offset + payload.size());
      messages += segment.last;
    }
    const MutableBytes ulpdu = MutableBytes(mpa_spare).subspan(
        wire::kFpduHeaderSize, segment.header_size() + payload.size());
    std::ranges::copy(payload, wire::EmitSegmentHeader(segment, ulpdu).begin());
    const bool cut =
        input_.MaybeMutate(ulpdu.first(std::min<size_t>(ulpdu.size(), 80))) && input_.Flag();
    const size_t size = wire::SealFpdu(agreement_.receiving, sent_bytes_,
                                       cut ? input_.Below(ulpdu.size()) : ulpdu.size(), mpa_spare);
    const MutableBytes fpdu = MutableBytes(mpa_spare).first(size);
    input_.MaybeMutate(fpdu);
    Append(channel_.to_qp, fpdu);
    sent_bytes_ += size;
  }

  void SendResponse() {
    if (input_.Flag() || reads_.empty()) {
      if (atomics_.empty()) return;
      Send({.opcode = RdmapOpcode::kAtomicResponse},
           AsBytes(wire::AtomicResponse{input_.Near(atomics_.front()), 1}));
      return atomics_.pop_front();
    }
    wire::ReadRequest& read = reads_.front();
    const uint32_t size =
        input_.Near(std::min<uint32_t>(read.size, 16384 >> input_.Below(8))) % 32768;
    const bool last = size >= read.size;
    Send({.opcode = RdmapOpcode::kReadResponse,
          .last = last,
          .stag = read.sink_stag,
          .offset = read.sink_offset},
         Buffer(size, 0x22));
    read = {read.sink_stag, read.sink_offset + size, read.size - size};
    if (last) reads_.pop_front();
  }

  void Forge() {
    wire::Segment segment{.opcode = RdmapOpcode(input_.Below(13)), .last = input_.Byte() < 0xc0};
    const bool atomic = segment.opcode == RdmapOpcode::kAtomicRequest;
    const uint32_t length = atomic ? 8 : program_.ChooseLength();
    const auto [address, key] = program_.ChooseTarget(length);
    const wire::MemoryKey stag{key};
    segment.stag = stag;
    segment.offset = address;
    if (atomic) {
      const uint64_t mask = input_.Near(uint64_t{0});
      Send(segment,
           AsBytes(wire::AtomicRequest{input_.Below(4), 1, stag, address, 1, mask, 0, mask}));
    } else if (segment.opcode == RdmapOpcode::kReadRequest) {
      Send(segment,
           AsBytes(wire::ReadRequest{wire::MemoryKey{1}, 0, input_.Near(length), stag, address}));
    } else if (segment.opcode == RdmapOpcode::kTerminate) {
      Send(segment, input_.UpTo(input_.Below(64)));
    } else {
      Send(segment, Buffer(length, 0x33));
    }
  }

  Input& input_;
  Channel channel_;
  sim::Network network_{1};
  sim::Host host_{network_, sim::kAddressA, Program::kMemorySize};
  sim::IwarpEnd end_{host_, mpa_scratch};
  Program program_{input_, end_};
  bool initiator_ = false;
  iwarp::NegotiatedParams agreement_;

  // The rest is the state of the simulated peer.
  uint64_t sent_bytes_ = 0;
  uint64_t parsed_bytes_ = 0;
  size_t unread_reply_ = 0;
  bool terminated_ = false;
  std::array<std::pair<uint32_t, uint64_t>, wire::kQueueCount> queues_{};
  std::deque<wire::ReadRequest> reads_;
  std::deque<uint32_t> atomics_;
};

}  // namespace

void FuzzMpa(Input& input) {
  MpaRun run(input);
  if (!run.Start()) return;
  while (input.NextStep()) run.Step();
  run.Finish();
}

}  // namespace verbsd::fuzz
