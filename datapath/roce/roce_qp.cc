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
  if (in_batch_) roce_.WithholdAcks();  // The batch's writes have stalled, and are dropped.
  roce_.SendHeldAck();
  watch().Finish();
  faulty_port_.reset();
  TakeHeld();
  port_.Remove(*this);
}

std::string RoceQp::peer() const {
  const wire::IpAddress& address = roce_.flow().destination;
  return address.is_unspecified() ? "" : address.ToString();
}

uint32_t RoceQp::mtu() const {
  if (spec().type == IBV_QPT_UD) return port_.active_mtu();
  return roce_.attributes().path_mtu >= IBV_MTU_256 ? roce_.mtu() : 0;
}

void RoceQp::OnDrop(PortCounter reason, uint32_t packets) {
  context().capture().OnArrivalDropped(reason);
  // A member that only sends to a group posts no receives for its own datagrams.
  if (arriving_.destination.is_multicast() && port_.Owns(arriving_.source)) return;
  watch().OnDrop(arriving_.source, reason, packets);
  port_.drop_runs().Add({arriving_.source, reason, spec().number}, packets, &context().client());
}

Qp* RoceQp::LocalPeer() const {
  const RocePort* port =
      spec().type == IBV_QPT_RC ? port_.LocalPortOf(roce_.flow().destination) : nullptr;
  return port != nullptr ? port->FindQp(roce_.destination_qp()) : nullptr;
}

void RoceQp::UseFaults(QpFaults* faults) {
  Qp::UseFaults(faults);
  faulty_port_ = faults != nullptr ? std::make_unique<FaultyPort>(*this, *faults) : nullptr;
}

void RoceQp::HurryDelayed() {
  if (faulty_port_) faulty_port_->Hurry();
}

void RoceQp::Receive(const wire::Envelope& envelope, Bytes udp_payload,
                     const wire::Packet& packet) {
  const Capture::Arrival arrival(context().capture(), subject(), envelope.headers, udp_payload);
  roce_.own_counters().Add(PortCounter::kRcvdPkts, packet.count());
  roce_.own_counters().Add(PortCounter::kRcvdBytes,
                           packet.count() * (envelope.headers.size() + udp_payload.size()));
  faulty_port_ ? faulty_port_->Receive(envelope, packet) : Deliver(envelope, packet);
}

void RoceQp::Deliver(const wire::Envelope& envelope, const wire::Packet& packet) {
  arriving_ = AddressPair::Of(envelope.flow);
  if (packet.has_xrceth()) PrepareFor(packet.xrceth.srq);
  if (!takes_packets()) return Hold(envelope, packet);
  const Capture::QpScope scope(context().capture(), subject());
  in_batch_ = true;
  roce_.Receive(context().loop().now(), envelope, packet);
}

// The batch stays open if its writes stall, so that nothing is acknowledged before it is in memory.
void RoceQp::EndReceiveBatch() {
  if (!in_batch_) return;
  const Capture::QpScope scope(context().capture(), subject());
  context().memory().WriteStaged();
  in_batch_ = context().is_stalled();
  if (!in_batch_) roce_.EndReceiveBatch();
  AfterActivity();
}

// To drop these would cost RC a timeout, and lose UC and UD messages.
[[gnu::noinline]] void RoceQp::Hold(const wire::Envelope& envelope, const wire::Packet& train) {
  constexpr size_t kMaxHeldBytes = size_t{2} << 20;
  if (context().is_stalled()) Suspend(/*interrupted=*/false);
  for (uint32_t i = 0; i < train.count(); ++i) {
    if (context().held_bytes() >= kMaxHeldBytes) {
      return roce_.CountDrop(PortCounter::kDropClientStalled, train.count() - i);
    }
    HeldPacket& held = held_.emplace_back(HeldPacket{envelope.flow, train.Single(i)});
    Append(held.bytes, envelope.headers);
    Append(held.bytes, held.packet.payload);
    context().held_bytes() += sizeof held + held.bytes.size();
  }
}

size_t RoceQp::HeldBytes() const {
  size_t bytes = 0;
  for (const HeldPacket& held : held_) bytes += sizeof held + held.bytes.size();
  return bytes;
}

void RoceQp::MoveTo(Context& to) {
  context().held_bytes() -= HeldBytes();
  to.held_bytes() += HeldBytes();
  Qp::MoveTo(to);
}

void RoceQp::AbandonBatch() {
  const Capture::QpScope scope(context().capture(), subject());
  if (std::exchange(in_batch_, false)) roce_.EndReceiveBatch();
}

std::vector<RoceQp::HeldPacket> RoceQp::TakeHeld() {
  context().held_bytes() -= HeldBytes();
  return std::exchange(held_, {});
}

void RoceQp::DeliverHeld() {
  EndReceiveBatch();
  if (context().is_stalled()) return Suspend(/*interrupted=*/false);
  const Capture::QpScope scope(context().capture(), subject());
  in_batch_ = true;
  roce_.OnResumed(context().loop().now());
  for (HeldPacket& held : TakeHeld()) {
    const Bytes bytes = held.bytes;
    held.packet.payload = bytes.last(held.packet.payload.size());
    Deliver({held.flow, bytes.first(bytes.size() - held.packet.payload.size())}, held.packet);
  }
  EndReceiveBatch();
}

}  // namespace verbsd::datapath
