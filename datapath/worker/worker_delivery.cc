#include <algorithm>

#include "datapath/eal/mbuf.h"
#include "datapath/worker/worker.h"

// The way of a checked packet to its QP, within a worker and between workers.
namespace verbsd::datapath {
namespace {

constexpr size_t kMaxWaitingMads = 2048;

}  // namespace

void Worker::Deliver(Port& port, const wire::Datagram& datagram, const wire::Packet& packet) {
  PortCounters& counters = port.counters();
  const uint32_t number = packet.destination_qp;
  const bool multicast = datagram.flow.destination.is_multicast();
  // Every worker gets a copy of a multicast.
  if (!multicast || index_ == 0) {
    counters.Add(PortCounter::kRcvdPkts);
    counters.Add(PortCounter::kRcvdBytes, datagram.whole.size());
    if (tap_.is_on() && !port.Owns(datagram.flow.source)) {
      tap_.OnArrival(port.index(), datagram.whole);
    }
  }

  if (multicast) {
    const auto group = port.groups().find(datagram.flow.destination);
    if (group == port.groups().end() || number != wire::kMulticastQp) {
      if (index_ == 0) counters.Add(PortCounter::kDropUnknownQp);
      return;
    }
    for (Qp* member : group->second) DeliverTo(*member, datagram, packet);
    return;
  }
  if (number == wire::kGeneralServicesQp) return DeliverMad(port, datagram, packet);

  Qp* qp = receiver_ != nullptr && receiver_->spec().number == number ? receiver_ : FindQp(number);
  if (qp != nullptr && &qp->context().port() == &port) return DeliverTo(*qp, datagram, packet);
  const bool answered = port.time_wait().Answer(now_, datagram.flow, packet, port);
  counters.Add(answered ? PortCounter::kDuplicateRequest : PortCounter::kDropUnknownQp);
}

void Worker::DeliverTo(Qp& qp, const wire::Datagram& datagram, const wire::Packet& packet) {
  if (receiver_ != &qp) {
    SettleReceiver();
    receiver_ = &qp;
    Attend(qp.context());  // Its application is about to answer.
  }
  tap_.OnQp(qp, Tap::Kind::kReceived, datagram.whole);
  const Tap::Turn turn(tap_, qp);
  qp.roce().Receive(now_, datagram, packet);
}

void Worker::SettleReceiver() {
  if (receiver_ != nullptr) std::exchange(receiver_, nullptr)->Settle();
}

void Worker::DeliverMad(Port& port, const wire::Datagram& datagram, const wire::Packet& packet) {
  Drop drop;
  if (packet.service != wire::Service::kUd) {
    drop = PortCounter::kDropWrongService;
  } else if (packet.deth.qkey != wire::kGeneralServicesQkey) {
    drop = PortCounter::kDropBadQkey;
  } else if (packet.payload.size() != sizeof(wire::Mad)) {
    drop = PortCounter::kDropBadMad;
  } else if (mads_.size() == kMaxWaitingMads) {
    drop = PortCounter::kDropQueueFull;
  }
  if (drop) return port.counters().Add(*drop);
  Bytes payload = packet.payload;
  mads_.push_back({port.index(), datagram.flow, Take<wire::Mad>(payload)});
  CallControl();
}

std::vector<ReceivedMad> Worker::TakeMads() { return std::exchange(mads_, {}); }

void Worker::Forward(Port& port, uint32_t source_qp, uint32_t qp, rte_mbuf* datagram) {
  datagram->hash.usr = source_qp;
  PostTo(WorkerOf(qp), port, datagram);
}

void Worker::ForwardToAll(Port& port, const rte_mbuf* datagram) {
  for (size_t worker = 0; worker < outboxes_.size(); ++worker) {
    if (rte_mbuf* copy = rte_pktmbuf_copy(datagram, pool_, 0, UINT32_MAX)) {
      PostTo(worker, port, copy);
    } else {
      port.counters().Add(PortCounter::kDropNoBuffer);
    }
  }
}

void Worker::PostTo(size_t worker, Port& port, rte_mbuf* datagram) {
  if (outboxes_[worker].size() == kBurst) FlushOutbox(worker);
  datagram->port = port.index();
  outboxes_[worker].push_back(datagram);
}

void Worker::FlushOutbox(size_t worker) {
  Burst& outbox = outboxes_[worker];
  if (outbox.empty()) return;
  Worker& other = *team_[worker];
  for (rte_mbuf* datagram : Enqueue(other.inbox_, {outbox.data(), outbox.size()})) {
    ports_[datagram->port]->counters().Add(PortCounter::kDropQueueFull);
    rte_pktmbuf_free(datagram);
  }
  outbox.clear();
  other.Interrupt();
}

// Takes more than a burst can send, so that unacknowledged local traffic cannot pile up.
bool Worker::PollInbox() {
  std::array<rte_mbuf*, 4 * kBurst> room;
  const std::span<rte_mbuf*> datagrams = Dequeue(inbox_, room);
  for (rte_mbuf* buffer : datagrams) {
    Port& port = *ports_[buffer->port];
    if (buffer->packet_type == RTE_PTYPE_L4_TCP) {
      port.tcp()->OnForwarded(buffer);
      continue;
    }
    wire::Datagram datagram;
    wire::Packet packet;
    Drop drop = wire::ParseDatagram(BytesOf(buffer), datagram);
    if (!drop) drop = wire::ParsePacket(datagram.udp_payload, packet);
    if (drop) {
      port.counters().Add(*drop);
    } else {
      if (!datagram.flow.destination.is_multicast()) datagram.flow.source_qp = buffer->hash.usr;
      Deliver(port, datagram, packet);
    }
  }
  Free(datagrams);
  return !datagrams.empty();
}

}  // namespace verbsd::datapath
