#include <gtest/gtest.h>

#include "protocol/wire/ethernet.h"
#include "protocol/wire/icrc.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/fuzz/program.h"
#include "tests/harness/sim/refusal.h"

// Fuzzes two connected QPs with forged packets. Their own valid traffic reaches the deep states.
namespace verbsd::fuzz {
namespace {

using wire::Opcode;
using wire::Service;

constexpr uint32_t kQkey = 0x11;

struct RoceEnd {
  RoceEnd(Input& input, sim::Network& network, const wire::IpAddress& address, ibv_qp_type type)
      : host(network, address, Program::kMemorySize),
        endpoint(host.AddEndpoint(type)),
        program(input, endpoint) {
    host.window_capacity = input.OneOf({384U, 32U});
    host.ecn = !input.Rarely();
    if (const uint32_t buffers = input.OneOf({1024U, 4U, 0U})) host.bulk_pool.emplace(buffers);
  }

  sim::Host host;
  sim::Endpoint& endpoint;
  Program program;
  wire::Flow flow;  // This leads to the other end.

  // These come from this end's packets, and make forged packets plausible.
  uint32_t request_psn = 0;
  uint32_t expected_bsn = 0;
  wire::Beth beth;
};

class RoceRun {
 public:
  explicit RoceRun(Input& input) : input_(input) {
    network_.keeps_log = false;
    network_.lose = [this](const sim::Network::Record& sent) { return OnPacketSent(sent); };
    for (RoceEnd* end : {&a_, &b_}) {
      end->flow = end->host.FlowTo(Other(*end).host);
      Connect(*end);
    }
  }

  void Step() {
    const uint8_t choice = input_.Byte();
    RoceEnd& end = choice & 0x80 ? b_ : a_;
    // clang-format off
    switch (choice % 16) {
      case 0: case 1: case 2: return PassTime(network_, ChooseDuration(input_));
      case 3: case 4: case 5: return PostSend(end);
      case 6:                 return end.program.PostReceive();
      case 7:                 return ChangeNetwork();
      case 8:                 return ChangeState(end);
      case 9:                 return end.program.ChangeMemory();
      case 10:                return SendRaw(end);
      case 11:                return ForgeCnpOrOffer(end);
      default:                return Forge(end);
    }
    // clang-format on
  }

  void Finish() {
    PassTime(network_, std::chrono::milliseconds(1));
    for (RoceEnd* end : {&a_, &b_}) {
      end->endpoint.MoveTo(IBV_QPS_ERR);
      end->endpoint.qp->Transmit(network_.now(), UINT32_MAX);
      end->endpoint.qp->OnTimer(network_.now() + std::chrono::seconds(1));
      end->program.CheckEnd();
      EXPECT_EQ(end->endpoint.qp->deadline(), kNever) << "a failed QP keeps a timer";
      EXPECT_EQ(end->host.bulk_pool ? end->host.bulk_pool->in_use() : 0, 0);
    }
  }

 private:
  RoceEnd& Other(const RoceEnd& end) { return &end == &a_ ? b_ : a_; }

  void Connect(RoceEnd& end) {
    end.request_psn = connection_.psn;
    end.expected_bsn = 0;
    if (type_ != IBV_QPT_UD) return ConnectOneEnd(end.endpoint, Other(end).endpoint, connection_);
    end.endpoint.Modify({.qp_state = IBV_QPS_INIT, .qkey = kQkey, .port_num = 1},
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    end.endpoint.MoveTo(IBV_QPS_RTR);
    end.endpoint.Modify({.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN);
  }

  // Returns whether the packet is lost.
  bool OnPacketSent(const sim::Network::Record& sent) {
    if (forging_) return false;
    RoceEnd& end = sent.source == a_.host.address ? a_ : b_;
    const wire::Packet& packet = sent.packet;
    if (packet.opcode == Opcode::kBulkStatus) {
      end.expected_bsn = packet.seth.expected;
    } else if (packet.opcode != Opcode::kBulkOffer && packet.service != Service::kCnp) {
      if (packet.on_bulk_leg()) end.beth = packet.beth;
      if (packet.is(wire::kFirst) && !packet.is(wire::kResponse)) end.request_psn = packet.psn;
    }
    loss_pattern_ = std::rotr(loss_pattern_, 1);
    return (loss_pattern_ & 1) != 0;
  }

  void ChangeNetwork() {
    loss_pattern_ = input_.Flag() ? input_.Any<uint32_t>() : input_.OneOf({0U, ~0U, 2U, 0x100U});
    network_.faults = {.duplicate = input_.Rarely() ? 0.2 : 0, .delay = input_.Rarely() ? 0.2 : 0};
  }

  void PostSend(RoceEnd& end) {
    using enum verbs::Operation;
    if (type_ == IBV_QPT_UD) {
      return end.program.PostSend({kSend, kSendWithImmediate}, [&](verbs::SendRequest& request) {
        request.datagram = {input_.Rarely() ? nullptr : &end.flow, Other(end).endpoint.qp->number(),
                            input_.Near(kQkey)};
      });
    }
    if (type_ == IBV_QPT_XRC_SEND) {
      if (&end == &b_) return;
      return end.program.PostSend(
          {kWrite, kRead, kSend, kWriteWithImmediate, kSendWithImmediate, kCompareSwap, kFetchAdd,
           kSendWithInvalidate},
          [&](verbs::SendRequest& request) { request.remote.srq = input_.Near(0U) & 3; });
    }
    if (type_ == IBV_QPT_UC) {
      return end.program.PostSend(
          {kWrite, kSend, kWriteWithImmediate, kSendWithImmediate, kBindWindow, kLocalInvalidate});
    }
    end.program.PostSend({kWrite, kRead, kSend, kWriteWithImmediate, kSendWithImmediate,
                          kCompareSwap, kFetchAdd, kBindWindow, kLocalInvalidate,
                          kSendWithInvalidate, kFlush, kAtomicWrite});
  }

  void ChangeState(RoceEnd& end) {
    const ibv_qp_attr changes{
        .qp_state = input_.OneOf({IBV_QPS_RESET, IBV_QPS_SQD, IBV_QPS_RTS, IBV_QPS_ERR}),
        .qp_access_flags = input_.Near(connection_.access),
        .ah_attr = {.is_global = 1, .port_num = 1},
        .en_sqd_async_notify = 1,
        .max_rd_atomic = input_.Near<uint8_t>(1),
        .max_dest_rd_atomic = input_.Near<uint8_t>(1)};
    const unsigned more = input_.OneOf<unsigned>(
        {0, IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_ACCESS_FLAGS, IBV_QP_AV, IBV_QP_TIMEOUT,
         IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MAX_DEST_RD_ATOMIC});
    sim::RefusalOf([&] { end.endpoint.qp->Modify(changes, IBV_QP_STATE | more, end.flow); });
    end.endpoint.ArmTimer();
    if (end.endpoint.qp->state() != IBV_QPS_RESET) return;
    end.program.OnReset();
    Connect(end);
  }

  wire::Packet ChoosePacket(RoceEnd& to, uint32_t size) {
    const ibv_qp_attr now = to.endpoint.qp->Query();
    wire::Packet packet = Other(to).endpoint.qp->NewPacket(Opcode(input_.Below(32)), {});
    const uint8_t bits = input_.Byte();
    if (bits & 1) packet.service = bits >= 0xf0 ? Service(bits >> 1 & 7) : Service::kBulk;
    packet.ack_request = (bits & 2) != 0;
    packet.solicited = (bits & 4) != 0;
    packet.destination_qp = to.endpoint.qp->number();
    const bool answers = packet.is(wire::kResponse | wire::kHasSeth);
    packet.psn = input_.Near(!answers ? now.rq_psn : bits & 8 ? now.sq_psn - 1 : to.request_psn);
    packet.deth.qkey = kQkey;
    if (packet.service == Service::kUd) packet.deth.qkey = input_.Near(kQkey);
    if (packet.has_xrceth()) packet.xrceth.srq = input_.Near(0U);
    if (packet.on_bulk_leg()) packet.beth.bsn = input_.Near(to.expected_bsn++);
    if (packet.is(wire::kHasSeth)) {
      packet.beth = {input_.Near(to.beth.attempt), input_.Near<uint32_t>(to.beth.bsn)};
      packet.seth = {.expected = input_.Near<uint32_t>(to.beth.bsn) - input_.Below(32) + 1,
                     .echo = wire::Seth::Echo(input_.Below(4)),
                     .span = input_.Near<uint16_t>(256),
                     .window = input_.Near<uint16_t>(16)};
      input_.MaybeMutate(AsMutableBytes(packet.seth));
    }
    if (packet.is(wire::kHasReth | wire::kHasAtomicEth)) {
      const uint32_t length = input_.Near(input_.Flag() ? to.program.ChooseLength() : size);
      const auto [address, key] = to.program.ChooseTarget(length);
      packet.reth = {address, wire::MemoryKey{key}, length};
      packet.atomic = {address, wire::MemoryKey{key}, 1, 0};
    }
    if (packet.is(wire::kHasFeth)) packet.feth.level_and_type = input_.Byte() ^ 1;
    if (packet.is(wire::kHasAeth) && input_.Flag()) packet.aeth.syndrome = input_.Byte();
    if (packet.is(wire::kHasIeth)) packet.invalidate_rkey = wire::MemoryKey{to.program.ChooseKey()};
    return packet;
  }

  void Forge(RoceEnd& to) {
    const uint32_t mtu = verbs::MtuBytes(connection_.mtu);
    const uint32_t size = input_.Near(input_.OneOf({mtu, 8U, 0U, 1U})) % (wire::kMaxMtu + 1);
    const wire::Packet packet = ChoosePacket(to, size);
    if (!wire::Carries(packet.service, packet.opcode)) return;
    if (input_.Rarely()) return DeliverToTimeWait(to, packet);
    wire::Flow flow = Other(to).flow;
    if (input_.Rarely()) flow.traffic_class = wire::WithEcn(0, wire::Ecn::kCe);
    forging_ = true;
    Other(to).host.Send(flow, packet, packet.is(wire::kHasPayload) ? size : 0, [&](auto out) {
      if (packet.is(wire::kHasSeth)) input_.Fill(out.first(std::min<size_t>(out.size(), 8)));
      return true;
    });
    forging_ = false;
  }

  // Handles the packet as if the QP had been destroyed.
  void DeliverToTimeWait(RoceEnd& to, const wire::Packet& packet) {
    if (const auto entry = to.endpoint.qp->time_wait_entry()) {
      roce::TimeWait time_wait;
      time_wait.Add({}, packet.destination_qp, *entry);
      time_wait.Answer(network_.now(), Other(to).flow, packet, to.host);
    }
  }

  void ForgeCnpOrOffer(RoceEnd& to) {
    RoceEnd& from = Other(to);
    forging_ = true;
    if (input_.Flag()) {
      from.host.SendCnp(from.flow, to.endpoint.qp->number());
    } else {
      const wire::BulkOffer offer{
          .lowest_version = input_.Near(wire::kBulkVersion),
          .destination_qp = to.endpoint.qp->number(),
          .source_qp = wire::QpNumber{input_.Near(ToInteger(from.endpoint.qp->number()))}};
      from.host.SendMad(from.flow, offer.ToMad());
    }
    forging_ = false;
  }

  // The buffer is exactly as long as the datagram, so the sanitizer sees any read beyond it.
  void SendRaw(RoceEnd& to) {
    const wire::Flow& flow = Other(to).flow;
    Buffer bytes(input_.Below(400));
    const uint32_t layer = bytes.size() < flow.header_size() ? 0 : input_.Below(3);
    const MutableBytes chosen = MutableBytes(bytes).subspan(layer == 0 ? 0 : flow.header_size());
    input_.Fill(chosen.first(std::min<size_t>(chosen.size(), layer == 2 ? 40 : 128)));
    if (layer != 0) wire::EmitDatagramHeaders(flow, bytes);
    if (layer == 2 && bytes.size() >= flow.header_size() + sizeof(wire::Bth) + wire::kIcrcSize) {
      MutableBytes rest = MutableBytes(bytes).subspan(flow.header_size());
      Put(rest, wire::Bth{.opcode = rest[0],
                          .flags = static_cast<uint8_t>(rest[1] & 0xf0),
                          .pkey = wire::kDefaultPkey,
                          .destination_qp = wire::QpNumber{rest[2]},
                          .psn = to.endpoint.qp->Query().rq_psn + rest[3]});
      wire::SealIcrc(bytes);
    }
    input_.MaybeMutate(bytes);

    wire::Datagram datagram;
    wire::Packet packet;
    const Bytes in_frame = wire::IpDatagramOf(bytes);
    if (wire::ParseDatagram(in_frame.empty() ? bytes : in_frame, datagram)) return;
    if (wire::ParsePacket(datagram.payload, packet)) return;
    const wire::Icrc icrc(datagram.headers);
    EXPECT_GE(icrc.FindIdentification(datagram.payload, 7).has_value(),
              icrc.Verify(datagram.payload));
    if (packet.opcode != Opcode::kBulkOffer) {
      EXPECT_EQ(wire::PacketSize(packet, packet.payload.size()), datagram.payload.size());
    }
    to.endpoint.qp->Receive(network_.now(), datagram, packet);
    to.endpoint.qp->EndReceiveBatch();
    to.endpoint.ArmTimer();
  }

  Input& input_;
  const ibv_qp_type type_ = input_.OneOf({IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD,
                                          IBV_QPT_RC, IBV_QPT_XRC_SEND, IBV_QPT_UC, IBV_QPT_UD});
  const bool ipv6_ = input_.Rarely();
  const sim::Connection connection_{.mtu = input_.OneOf({IBV_MTU_256, IBV_MTU_1024, IBV_MTU_4096}),
                                    .psn = input_.OneOf({100U, wire::kPsnMask - 3}),
                                    .timeout = input_.OneOf<uint8_t>({14, 0, 5}),
                                    .retry_count = input_.OneOf<uint8_t>({7, 0, 1}),
                                    .rnr_retry = input_.OneOf<uint8_t>({7, 0, 1}),
                                    .rd_atomic = input_.OneOf<uint8_t>({4, 1, 0, 128})};
  sim::Network network_{1};
  RoceEnd a_{input_, network_, sim::AddressOf(1, ipv6_), type_};
  RoceEnd b_{input_, network_, sim::AddressOf(2, ipv6_),
             type_ == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : type_};
  uint32_t loss_pattern_ = 0;  // It rotates by one bit per packet, and a set bit is a drop.
  bool forging_ = false;
};

}  // namespace

void FuzzRoce(Input& input) {
  RoceRun run(input);
  while (input.NextStep()) run.Step();
  run.Finish();
}

}  // namespace verbsd::fuzz
