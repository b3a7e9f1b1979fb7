#include "protocol/roce/ud_qp.h"

#include <algorithm>
#include <array>

namespace verbsd::roce {
namespace {

// In a work request, a Q_Key with this bit selects the QP's own Q_Key (IBTA C10-15).
constexpr uint32_t kUseOwnQkey = 1U << 31;

}  // namespace

void UdQp::OnModified(unsigned mask) {
  if (mask & IBV_QP_SQ_PSN) next_ = wire::Psn(attributes().sq_psn);
}

uint32_t UdQp::SendPackets(Time /*now*/, uint32_t budget) {
  uint32_t used = 0;
  for (verbs::SendRequest request; used < budget && NextRequest(request); ++used) {
    if (request.status == IBV_WC_SUCCESS) Send(request);
    if (is_stalled()) {
      stalled_request_ = request;
      break;
    }
    CompleteSend(request);
  }
  return used;
}

bool UdQp::NextRequest(verbs::SendRequest& out) {
  if (!stalled_request_) return FetchSend(out);
  out = *stalled_request_;
  stalled_request_.reset();
  return true;
}

void UdQp::Abandon() {
  if (stalled_request_) FlushSend(*stalled_request_);
  stalled_request_.reset();
}

void UdQp::Send(verbs::SendRequest& request) {
  const verbs::DatagramTarget& target = request.datagram;
  if (target.flow == nullptr) {
    return Reject(request, IBV_WC_LOC_QP_OP_ERR, "the address handle's source GID is gone");
  }
  if (request.length > port().active_mtu()) {
    return Reject(request, IBV_WC_LOC_LEN_ERR, "a datagram is longer than the port's active MTU");
  }
  wire::Flow flow = *target.flow;
  flow.source_port = wire::EntropyPort(flow.flow_label, number(), target.qp);

  const bool immediate = request.operation == verbs::Operation::kSendWithImmediate;
  wire::Packet packet =
      NewPacket(immediate ? wire::Opcode::kSendOnlyWithImmediate : wire::Opcode::kSendOnly, next_);
  ++next_;
  packet.destination_qp = wire::QpNumber{ToInteger(target.qp) & wire::kQpNumberMask};
  packet.solicited = (request.flags & IBV_SEND_SOLICITED) != 0;
  packet.deth = {.qkey = (target.qkey & kUseOwnQkey) ? attributes().qkey : target.qkey,
                 .source_qp = number()};
  packet.immediate = request.immediate_or_key;
  verbs::Gather data(domain(), request, 0, request.length);
  if (!OpenFlow(flow, request.length)
           .Send(packet, request.length, [&](auto out) { return data.CopyTo(out); }) &&
      !is_stalled()) {
    Reject(request, IBV_WC_LOC_PROT_ERR, verbs::kBadGatherList);
  }
}

void UdQp::OnPacket(Time /*now*/, const wire::Envelope& envelope, const wire::Packet& packet) {
  if (packet.deth.qkey != attributes().qkey) return CountDrop(PortCounter::kDropBadQkey);
  if (!ClaimReceive()) return CountDrop(PortCounter::kOutOfBuffer);
  // Any host can send a datagram that is too long, so the receive waits for the next, as on rxe.
  // That of an SRQ fails instead, because the SRQ's other QPs could no longer use it.
  if (sizeof(ibv_grh) + packet.payload.size() > receive_capacity() && !shares_receive_queue()) {
    return CountDrop(PortCounter::kDropShortReceive);
  }

  // The IP header replaces the GRH. An IPv4 header fills its last 20 bytes (IBTA A17.4.5.2).
  std::array<uint8_t, sizeof(ibv_grh)> grh{};
  std::ranges::copy_backward(
      envelope.headers.first(envelope.headers.size() - sizeof(wire::UdpHeader)), grh.end());
  constexpr verbs::WriteOptions kWhole{.is_whole_receive = true};
  ibv_wc_status status = PlaceInReceive(0, {grh}, kWhole);
  if (status == IBV_WC_SUCCESS) status = PlaceInReceive(grh.size(), {packet.payload}, kWhole);
  if (domain().memory.Flush().failed()) status = IBV_WC_LOC_PROT_ERR;

  if (status == IBV_WC_LOC_PROT_ERR) {
    owner().OnFailure(status, verbs::kBadScatterList);
    return Fail(status);
  }
  if (status == IBV_WC_LOC_LEN_ERR) {
    owner().OnFailure(status, verbs::kShortReceive);
  } else if (const auto injected = InjectReceiveFailure()) {
    owner().OnFailure(*injected, verbs::kInjectedFault);
    return Fail(*injected);
  }
  const bool immediate = packet.is(wire::kHasImmediate);
  ibv_wc completion{.status = status,
                    .opcode = IBV_WC_RECV,
                    .byte_len = static_cast<uint32_t>(grh.size() + packet.payload.size()),
                    .src_qp = ToInteger(packet.deth.source_qp),
                    .wc_flags = IBV_WC_GRH | (immediate ? unsigned{IBV_WC_WITH_IMM} : 0)};
  // RoCE has no service level. mlx5 reports the IP version there, and UCX drops IPv4 without it.
  completion.sl = envelope.flow.source.is_v4() ? 2 : 1;
  if (immediate) completion.imm_data = packet.immediate;
  CompleteReceive(completion, packet.solicited);
}

}  // namespace verbsd::roce
