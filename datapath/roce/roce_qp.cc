#include "datapath/roce/roce_qp.h"

#include "datapath/roce/roce_port.h"
#include "protocol/roce/create_qp.h"

namespace verbsd::datapath {

RoceQp::RoceQp(Context& context, const Spec& spec, RocePort& port)
    : Qp(context, spec), port_(port), roce_(Adopt(roce::CreateQueuePair(Parts(), port))) {
  port_.Add(*this);
}

RoceQp::~RoceQp() {
  const Capture::QpScope scope(context().capture(), subject());
  roce_.SendHeldAck();
  port_.Remove(*this);
}

std::string RoceQp::peer() const {
  const wire::IpAddress& address = roce_.path().destination;
  return address.is_unspecified() ? "" : address.ToString();
}

Qp* RoceQp::LocalPeer() const {
  const RocePort* port =
      spec().type == IBV_QPT_RC ? port_.LocalPortOf(roce_.path().destination) : nullptr;
  return port != nullptr ? port->FindQp(roce_.destination_qp()) : nullptr;
}

void RoceQp::Receive(const wire::Envelope& envelope, Bytes udp_payload,
                     const wire::Packet& packet) {
  context().capture().OnQp(subject(), Capture::Kind::kReceived, envelope.headers, udp_payload);
  const Capture::QpScope scope(context().capture(), subject());
  roce_.Receive(context().loop().now(), envelope, packet);
}

void RoceQp::EndReceiveBatch() {
  const Capture::QpScope scope(context().capture(), subject());
  roce_.EndReceiveBatch();
  AfterActivity();
}

}  // namespace verbsd::datapath
