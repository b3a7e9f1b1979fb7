#include "protocol/roce/uc_qp.h"

#include <algorithm>

#include "protocol/roce/segmenter.h"

namespace verbsd::roce {

void UcQp::OnModified(unsigned mask) {
  if (mask & IBV_QP_SQ_PSN) next_ = wire::Psn(attributes().sq_psn);
  if (mask & IBV_QP_RQ_PSN) expected_ = wire::Psn(attributes().rq_psn);
}

uint32_t UcQp::SendPackets(Time /*now*/, uint32_t budget) {
  uint32_t used = 0;
  while (used < budget) {
    if (!sending_) {
      verbs::SendRequest fetched;
      if (!FetchSend(fetched)) break;
      sending_ = fetched;
      segments_sent_ = 0;
    }
    verbs::SendRequest& request = *sending_;
    if (request.status != IBV_WC_SUCCESS || request.is_local()) {
      if (request.status == IBV_WC_SUCCESS) ExecuteLocal(request);
      ++used;
    } else {
      const uint32_t left = PacketsFor(request.length) - segments_sent_;
      PacketWriter writer = OpenFlow();
      const uint32_t sent = SendSegments(*this, writer, request, segments_sent_,
                                         std::min(left, budget - used), next_);
      next_ += sent;
      segments_sent_ += sent;
      used += sent;
      if (sent < left && request.status == IBV_WC_SUCCESS) break;
    }
    CompleteSend(request);
    sending_.reset();
  }
  return used;
}

// After a PSN gap, the responder keeps its receive and waits for a new message (IBTA 9.8.2.2.1).
void UcQp::OnPacket(Time /*now*/, const wire::Envelope& /*envelope*/, const wire::Packet& packet) {
  const wire::Psn psn = wire::RestorePsn(packet.psn, expected_);
  if (psn != std::exchange(expected_, psn + 1)) {
    Count(PortCounter::kOutOfSequence);
    reassembler_.AbandonMessage();
  }
  if (packet.is(wire::kFirst)) {
    reassembler_.AbandonMessage();
  } else if (!reassembler_.in_message()) {
    return CountDrop(PortCounter::kDropUcBrokenMessage);
  }
  if (!reassembler_.ClaimReceiveFor(packet)) return reassembler_.AbandonMessage();
  if (const auto fault = reassembler_.Place(packet)) OnFault(*fault);
}

void UcQp::EndReceiveBatch() {
  if (const auto fault = reassembler_.Flush()) OnFault(*fault);
}

// An invalid request only drops its message, and an invalid receive fails the QP.
// Departure from IBTA 9.9.3: so does a receive that is too short, as it is the application's error.
void UcQp::OnFault(const RequestFault& fault) {
  fault.CountIn(*this);
  reassembler_.AbandonMessage();
  (void)reassembler_.Flush();
  if (fault.receive_status == IBV_WC_LOC_LEN_ERR || fault.receive_status == IBV_WC_LOC_PROT_ERR ||
      std::string_view(fault.why) == verbs::kInjectedFault) {
    owner().OnFailure(fault.receive_status, fault.why);
    Fail(fault.receive_status);
  }
}

void UcQp::Abandon() {
  reassembler_.AbandonMessage();
  if (sending_) FlushSend(*sending_);
  sending_.reset();
}

}  // namespace verbsd::roce
