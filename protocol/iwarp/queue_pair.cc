#include "protocol/iwarp/queue_pair.h"

#include <algorithm>

#include "protocol/iwarp/connection.h"
#include "protocol/verbs/qp_attributes.h"

namespace verbsd::iwarp {
namespace {

// The worker's budget is in packets, and this many bytes of a stream count as one.
constexpr size_t kBytesPerPacket = Scratch::kBytesPerTurn / 32;

}  // namespace

QueuePair::QueuePair(const verbs::QpParts& parts, Scratch& scratch)
    : verbs::QueuePair(parts), scratch_(scratch) {}

QueuePair::~QueuePair() = default;

// As in Linux, the attributes that TCP and MPA make redundant are ignored.
void QueuePair::Modify(const ibv_qp_attr& changes, unsigned mask) {
  verbs::CheckRanges(number(), changes, mask);
  const ibv_qp_state next = (mask & IBV_QP_STATE) ? changes.qp_state : state();
  if (next > IBV_QPS_ERR) verbs::RefuseModification(number(), "there is no such state");
  if (state() > IBV_QPS_RTS && next != IBV_QPS_RESET && next <= IBV_QPS_RTS) {
    verbs::RefuseModification(number(),
                              "an iWARP QP that has closed or failed must be reset first");
  }
  if (is_idle() && (next == IBV_QPS_RTS || next == IBV_QPS_SQE)) {
    verbs::RefuseModification(
        number(),
        "an iWARP QP gets to RTS by being connected: use the RDMA CM (perftest: -R), or "
        "hide iWARP from the program with `verbsctl run --device roce_IF`");
  }
  Apply(changes, mask & (IBV_QP_ACCESS_FLAGS | IBV_QP_PORT));
  if (next == IBV_QPS_SQD) {
    Close();
  } else if (next == IBV_QPS_SQE && state() != IBV_QPS_ERR) {
    connection_->Terminate({wire::TermError::kRdmapCatastrophic, "the application asked for it"});
  } else if (next == IBV_QPS_RESET || next == IBV_QPS_ERR || is_idle()) {
    Apply({.qp_state = next}, IBV_QP_STATE);
  }
}

void QueuePair::Connect(Time now, std::unique_ptr<ByteStream> stream,
                        const NegotiatedParams& negotiated) {
  Apply({.qp_state = IBV_QPS_RTS,
         .max_rd_atomic = static_cast<uint8_t>(negotiated.ord),
         .max_dest_rd_atomic = static_cast<uint8_t>(negotiated.ird)},
        IBV_QP_STATE | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC);
  connection_ = std::make_unique<Connection>(*this, std::move(stream), scratch_, negotiated);
  closer_.reset();
  close_wanted_ = false;
  connection_->Start(now);
}

// A QP that may not send yet (RFC 5044 7.1.2) defers the close, so that its WRs still leave.
void QueuePair::Close() {
  if (state() != IBV_QPS_RTS) return;
  if (!std::exchange(close_wanted_, true)) owner().Wake();
  if (!connection_->is_opening()) Apply({.qp_state = IBV_QPS_SQD}, IBV_QP_STATE);
}

std::unique_ptr<Closer> QueuePair::ReleaseStream(Time now) {
  if (connection_) connection_->Stop();
  RunCloser(now);
  return std::move(closer_);
}

void QueuePair::RunCloser(Time now) {
  if (connection_ && connection_->has_stopped()) {
    closer_ = std::exchange(connection_, nullptr)->Leave(now);
  }
  if (closer_ && !closer_->Run(now)) closer_.reset();
}

uint32_t QueuePair::Transmit(Time now, uint32_t budget) {
  const uint32_t used = verbs::QueuePair::Transmit(now, budget);
  RunCloser(now);
  return used;
}

uint32_t QueuePair::SendPackets(Time now, uint32_t budget) {
  if (is_idle()) return 0;
  const size_t moved =
      connection_->Run(now, std::min(budget * kBytesPerPacket, Scratch::kBytesPerTurn));
  if (close_wanted_) {
    Close();
    connection_->Close(now);
  }
  return static_cast<uint32_t>(moved / kBytesPerPacket);
}

// A connection that has stopped has woken the owner, and becomes a Closer in the next Transmit.
Time QueuePair::deadline() const {
  if (closer_) return closer_->deadline();
  return connection_ && !connection_->has_stopped() ? connection_->deadline() : kNever;
}

void QueuePair::OnTimer(Time now) {
  if (now < deadline()) return;
  closer_ ? RunCloser(now) : connection_->OnDeadline(now);
}

void QueuePair::HurryDelayed() {
  if (connection_) connection_->HurryDelayed();
}

uint32_t QueuePair::segment_size() const {
  return connection_ ? static_cast<uint32_t>(connection_->segment_size()) : 0;
}

void QueuePair::UpdateCounters() {
  if (connection_) connection_->UpdateCounters();
}

verbs::Observation QueuePair::Observe(Time now) {
  return connection_ ? connection_->Observe(now) : verbs::Observation{};
}

bool QueuePair::has_sends_in_progress() const {
  return connection_ && !connection_->requester().is_idle();
}

// Only the owner can know that the two QPs have the ends of one stream.
QueuePair::Pairing QueuePair::PairWith(const verbs::QueuePair& peer) {
  const auto& other = static_cast<const QueuePair&>(peer);
  if (other.state() != IBV_QPS_RTS || close_wanted_) return Pairing::kApart;
  return connection_->IsInStepWith(*other.connection_) ? Pairing::kInStep : Pairing::kOutOfStep;
}

bool QueuePair::MayAsk(const verbs::QueuePair& peer, unsigned access) const {
  return access == IBV_ACCESS_REMOTE_WRITE ||
         (attributes().max_rd_atomic != 0 && peer.attributes().max_dest_rd_atomic != 0);
}

// The caller may be the connection itself, so it is not destroyed until the next Transmit.
void QueuePair::Abandon() {
  if (!connection_) return;
  connection_->Stop();
  connection_->requester().Stop([this](const verbs::SendRequest& request) {
    FlushSend(request, request.status == IBV_WC_SUCCESS ? IBV_WC_WR_FLUSH_ERR : request.status);
  });
  owner().Wake();
}

}  // namespace verbsd::iwarp
