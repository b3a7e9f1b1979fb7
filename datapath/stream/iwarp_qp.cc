#include "datapath/stream/iwarp_qp.h"

#include "datapath/queues/scheduler.h"

namespace verbsd::datapath {

IwarpQp::IwarpQp(Context& context, const Spec& spec, iwarp::Scratch& scratch,
                 KernelSockets& sockets)
    : Qp(context, spec),
      sockets_(sockets),
      iwarp_(Adopt(std::make_unique<iwarp::QueuePair>(Parts(), scratch))) {
  // An iWARP QP starts in Idle, which Linux calls INIT.
  iwarp_.Modify({.qp_state = IBV_QPS_INIT}, IBV_QP_STATE);
}

void IwarpQp::Connect(std::unique_ptr<Stream> stream, const iwarp::NegotiatedParams& agreement,
                      std::string peer, const Connection& connection) {
  peer_end_.reset();
  stream->HandTo(*this);
  peer_ = std::move(peer);
  connection_ = connection;
  iwarp_.Connect(context().loop().now(), std::move(stream), agreement);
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

}  // namespace verbsd::datapath
