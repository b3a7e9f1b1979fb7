#include "datapath/stream/iwarp_qp.h"

#include "datapath/queues/scheduler.h"

namespace verbsd::datapath {

IwarpQp::IwarpQp(Context& context, const Spec& spec, iwarp::Scratch& scratch,
                 KernelSockets& sockets, OrphanedStreams& orphans)
    : Qp(context, spec),
      sockets_(sockets),
      orphans_(orphans),
      iwarp_(Adopt(std::make_unique<iwarp::QueuePair>(Parts(), scratch))) {
  // An iWARP QP starts in Idle, which Linux calls INIT.
  iwarp_.Modify({.qp_state = IBV_QPS_INIT}, IBV_QP_STATE);
}

IwarpQp::~IwarpQp() {
  watch().Finish();
  ReleaseStream();
  Disconnect();
}

void IwarpQp::Connect(std::unique_ptr<Stream> stream, const iwarp::NegotiatedParams& agreement,
                      const wire::IpAddress& local, const wire::IpAddress& peer, uint16_t peer_port,
                      const Connection& connection) {
  ReleaseStream();
  peer_end_.reset();
  stream->HandTo(*this);
  local_ = local;
  peer_ = peer;
  peer_port_ = peer_port;
  connection_ = connection;
  iwarp_.Connect(context().loop().now(), std::move(stream), agreement);
}

std::string IwarpQp::peer() const {
  return peer_.is_unspecified() ? "" : absl::StrCat(peer_.ToString(), " port ", peer_port_);
}

// The ends of local streams are numbered beyond all QPs.
Ends IwarpQp::ends() const {
  constexpr uint64_t kFirstEnd = uint64_t{1} << 32;
  if (!peer_end_) return {peer_};
  return {peer_, kFirstEnd + (*peer_end_ ^ 1), kFirstEnd + *peer_end_};
}

void IwarpQp::OnStreamReady() {
  // The application is likely to post an answer.
  context().scheduler().StartPolling(context());
  Wake();
}

void IwarpQp::OnStateChange(ibv_qp_state state) {
  Qp::OnStateChange(state);
  if (state == IBV_QPS_ERR || state == IBV_QPS_RESET) Disconnect();
}

void IwarpQp::Disconnect() {
  const Connection left = std::exchange(connection_, {});
  if (left.ended != nullptr) left.ended->Post(left.cm_id);
}

void IwarpQp::ReleaseStream() {
  std::unique_ptr<iwarp::Closer> closer = iwarp_.ReleaseStream(context().loop().now());
  if (closer == nullptr) return;
  static_cast<Stream&>(closer->stream()).LeaveQp();
  orphans_.Adopt(std::move(closer));
}

}  // namespace verbsd::datapath
