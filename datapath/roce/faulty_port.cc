#include "datapath/roce/faulty_port.h"

#include "datapath/queues/scheduler.h"
#include "datapath/roce/roce_port.h"
#include "datapath/roce/roce_qp.h"

namespace verbsd::datapath {
namespace {

// As in netem. All may pass at once, and a worker's inbox must have room for them.
constexpr size_t kMaxWaiting = 1000;

verbs::Traffic TrafficOf(const wire::Packet& packet) {
  using enum wire::Opcode;
  using verbs::Traffic;
  if (packet.service == wire::Service::kCnp) return Traffic::kOther;
  if (packet.is(wire::kSend)) return Traffic::kSend;
  if (packet.is(wire::kWrite)) return Traffic::kWrite;
  if (packet.opcode >= kReadRequest && packet.opcode <= kReadResponseOnly) return Traffic::kRead;
  if (packet.is_atomic_request() || packet.opcode == kAtomicAcknowledge) return Traffic::kAtomic;
  const bool is_ack = packet.opcode == kAcknowledge || packet.opcode == kBulkStatus;
  return is_ack ? Traffic::kAck : Traffic::kOther;
}

}  // namespace

FaultyPort::Delayed::Delayed(const Passenger& original, std::shared_ptr<Fault> by)
    : fault(std::move(by)), passenger(original) {
  Append(bytes, original.envelope.headers);
  Append(bytes, original.packet.payload);
  passenger.envelope.headers = Bytes(bytes).first(original.envelope.headers.size());
  passenger.packet.payload = Bytes(bytes).last(original.packet.payload.size());
}

size_t FaultyPort::Delayed::SizeOf(const Passenger& passenger) {
  return sizeof(Delayed) + passenger.envelope.headers.size() + passenger.packet.payload.size();
}

FaultyPort::FaultyPort(RoceQp& qp, QpFaults& faults) : qp_(qp), port_(qp.port()), faults_(faults) {
  qp_.roce().UsePort(*this);
}

FaultyPort::~FaultyPort() {
  Release(verbs::Direction::kOut, kNever);
  qp_.roce().UsePort(port_);
}

roce::PacketWriter FaultyPort::Open(const wire::Flow& flow, roce::Peer*, size_t) {
  flow_ = flow;
  return {*this, flow, port_.counters()};
}

MutableBytes FaultyPort::Reserve(size_t size) {
  return reserved_ = MutableBytes(buffer_).first(size);
}

void FaultyPort::Commit() {
  wire::Packet parsed;
  const Drop unparsable = wire::ParsePacket(reserved_, parsed);
  Admit(verbs::Direction::kOut, {{flow_}, {.payload = reserved_}},
        unparsable ? verbs::Traffic::kOther : TrafficOf(parsed),
        {flow_.destination, ToInteger(qp_.spec().number)});
}

void FaultyPort::Receive(const wire::Envelope& envelope, const wire::Packet& train) {
  Ends ends{envelope.flow.source};
  if (port_.LocalPortOf(ends.peer) != nullptr) {
    const bool is_datagram = train.service == wire::Service::kUd;
    ends.peer_number =
        ToInteger(is_datagram ? wire::QpNumber{train.deth.source_qp} : qp_.roce().destination_qp());
  }
  for (uint32_t i = 0; i < train.count(); ++i) {
    Admit(verbs::Direction::kIn, {envelope, train.Single(i)}, TrafficOf(train), ends);
  }
}

void FaultyPort::Admit(verbs::Direction direction, Passenger passenger, verbs::Traffic traffic,
                       const Ends& ends) {
  EventLoop& loop = qp_.context().loop();
  wire::Flow& flow = passenger.envelope.flow;
  size_t size = passenger.packet.payload.size();
  if (direction == verbs::Direction::kIn) size = wire::PacketSize(passenger.packet, size);
  const bool is_ecn_capable = wire::EcnOf(flow.traffic_class) != wire::Ecn::kNotEct;
  const QpFaults::Verdict verdict = faults_.OnPacket(
      loop.now(), {direction, traffic, flow.header_size() + size, ends, is_ecn_capable, false});
  if (verdict.lost) return RecordLoss(direction, passenger);
  if (verdict.marked) flow.traffic_class = wire::WithEcn(flow.traffic_class, wire::Ecn::kCe);
  passenger.corrupted = verdict.corrupted;

  Line& line = lines_[static_cast<size_t>(direction)];
  Time due = line.last_due = std::max(line.last_due, verdict.due);
  if (verdict.reordered) due += verbs::kReorderTime;
  const bool must_wait =
      due > loop.now() || (!line.waiting.empty() && line.waiting.begin()->first <= due);
  // A packet that no fault has delayed may still be behind one that was.
  const std::shared_ptr<Fault> holder = verdict.delayed_by || line.waiting.empty()
                                            ? verdict.delayed_by
                                            : line.waiting.rbegin()->second.fault;
  for (int copies = verdict.duplicated ? 2 : 1; copies > 0; --copies) {
    if (!must_wait || !holder) {
      Pass(direction, passenger);
    } else if (line.waiting.size() < kMaxWaiting && holder->TryHold(Delayed::SizeOf(passenger))) {
      line.waiting.emplace(std::piecewise_construct, std::tie(due), std::tie(passenger, holder));
      loop.timers().ArmBy(*this, due);
    } else {
      qp_.context().Count(DeviceCounter::kFaultDropped);
      RecordLoss(direction, passenger);
    }
  }
}

void FaultyPort::RecordLoss(verbs::Direction direction, const Passenger& passenger) const {
  Capture& capture = qp_.context().capture();
  if (!capture.is_on()) return;
  if (direction == verbs::Direction::kIn) return capture.OnArrivalDropped(std::nullopt);
  const Bytes payload = passenger.packet.payload;
  wire::HeaderBuffer headers;
  capture.OnQp(qp_.subject(), Capture::Kind::kUnsent,
               wire::EmitDatagramHeaders(passenger.envelope.flow, payload.size(), headers),
               payload);
}

// The port has checked the ICRC of a packet that is coming in, so this stands in for that check.
void FaultyPort::Pass(verbs::Direction direction, const Passenger& passenger) {
  if (direction == verbs::Direction::kOut) {
    port_.SendBuilt(passenger.envelope.flow, passenger.packet.payload, passenger.corrupted);
  } else if (passenger.corrupted) {
    qp_.arriving_ = AddressPair::Of(passenger.envelope.flow);
    qp_.roce().CountDrop(PortCounter::kDropBadIcrc);
  } else {
    qp_.Deliver(passenger.envelope, passenger.packet);
  }
}

bool FaultyPort::Release(verbs::Direction direction, Time until) {
  auto& [waiting, last_due] = lines_[static_cast<size_t>(direction)];
  const size_t before = waiting.size();
  while (!waiting.empty() && waiting.begin()->first <= until) {
    const Capture::QpScope scope(qp_.context().capture(), qp_.subject());
    Pass(direction, waiting.extract(waiting.begin()).mapped().passenger);
  }
  if (waiting.empty()) {
    last_due = {};
  } else {
    qp_.context().loop().timers().ArmBy(*this, waiting.begin()->first);
  }
  return waiting.size() != before;
}

// What arrives may be answered, so it goes first.
void FaultyPort::Release(Time until) {
  if (Release(verbs::Direction::kIn, until)) {
    qp_.context().scheduler().StartPolling(qp_.context());
    qp_.EndReceiveBatch();
  }
  Release(verbs::Direction::kOut, until);
}

std::shared_ptr<roce::Peer> FaultyPort::PeerAt(const wire::IpAddress& host) {
  return port_.PeerAt(host, qp_.context().client().uid);
}
size_t FaultyPort::worker() const { return port_.worker(); }
uint32_t FaultyPort::queue_capacity() const { return port_.queue_capacity(); }
roce::bulk::Pool* FaultyPort::BulkPoolFor(const wire::IpAddress& host) {
  return port_.BulkPoolFor(host);
}
bool FaultyPort::uses_ecn() const { return port_.uses_ecn(); }
bool FaultyPort::prefers_equal_sizes() const { return port_.prefers_equal_sizes(); }
uint32_t FaultyPort::active_mtu() const { return port_.active_mtu(); }

}  // namespace verbsd::datapath
