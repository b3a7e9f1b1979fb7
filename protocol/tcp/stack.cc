#include "protocol/tcp/stack.h"

#include <algorithm>

#include "protocol/tcp/socket.h"

namespace verbsd::tcp {
namespace {

// The segments that a connection may send before the next has its turn.
constexpr uint32_t kQuantum = 32;

}  // namespace

Stack::Stack(IpLayer& ip, PortCounters& counters, const SipKey& secret, const Settings& settings)
    : host_{ip, counters, settings}, secret_(secret) {}

std::unique_ptr<Socket> Stack::Connect(Time now, const Endpoints& ends, uint8_t traffic_class) {
  if (table_.contains(ends)) return nullptr;
  return std::make_unique<Socket>(Open(now, ends, traffic_class, nullptr));
}

std::unique_ptr<Listener> Stack::Listen(const wire::IpAddress& address, uint16_t port,
                                        size_t backlog) {
  if (listeners_.contains({address, port})) return nullptr;
  return std::make_unique<Listener>(*this, address, port, backlog);
}

// The ISS follows RFC 6528, and the timestamp offset RFC 7323 7.1.
std::shared_ptr<Tcb> Stack::Open(Time now, const Endpoints& ends, uint8_t traffic_class,
                                 const Segment* syn) {
  const uint64_t hash = SipHash(secret_, AsBytes(ends));
  const Connection::Spec spec{.ends = ends,
                              .traffic_class = traffic_class,
                              .iss = static_cast<uint32_t>(hash + now.time_since_epoch() / 4us),
                              .timestamp_offset = static_cast<uint32_t>(hash >> 32)};
  auto tcb = std::make_shared<Tcb>(*this, host_, now, spec, syn);
  table_[ends] = tcb;
  turns_.push_back(*tcb);
  return tcb;
}

bool Stack::Adopt(Socket& socket) {
  Tcb& tcb = *socket.tcb_;
  if (tcb.stack == this) return tcb.in_table;
  const bool in_table = tcb.in_table;
  if (in_table) tcb.stack->Remove(tcb);
  tcb.stack = this;
  tcb.connection.set_host(host_);
  if (!in_table) return false;
  // A TCB here with the same four-tuple is left from an earlier incarnation.
  if (const auto old = table_.find(tcb.connection.ends()); old != table_.end()) {
    Remove(*old->second);
  }
  table_[tcb.connection.ends()] = socket.tcb_;
  tcb.in_table = true;
  Update(tcb);
  return true;
}

void Stack::AbortAll(int error) {
  for (const auto& [ends, tcb] : decltype(table_)(table_)) {
    tcb->connection.Abort(error);
    Update(*tcb);
  }
}

void Stack::Receive(Time now, Bytes datagram, bool l4_checksum_verified) {
  Endpoints ends;
  Segment segment;
  if (const Drop drop = ParseSegment(datagram, ends, segment, l4_checksum_verified)) {
    return host_.counters.Add(*drop);
  }

  const bool opens = segment.has(kSyn) && !segment.has(kAck);
  if (const auto found = table_.find(ends); found != table_.end()) {
    Tcb& tcb = *found->second;
    if (!opens || !tcb.connection.IsSupersededBy(segment)) {
      host_.counters.Add(PortCounter::kTcpInSegs);
      tcb.connection.Receive(now, segment);
      return Update(tcb);
    }
    Remove(tcb);
  }

  // The state is CLOSED or LISTEN (RFC 9293 3.10.7.1 and 3.10.7.2).
  Listener* listener = FindListener(ends);
  if (listener != nullptr && opens) {
    host_.counters.Add(PortCounter::kTcpInSegs);
    if (!listener->MakeRoom(now)) return host_.counters.Add(PortCounter::kDropTcpBacklog);
    listener->accept_queue_.push_back(Open(now, ends, 0, &segment));
    listener->accept_queue_.back()->listener = listener;
  } else if (!host_.ip.ForwardUnmatched(ends, datagram)) {
    if (listener == nullptr || segment.has(kAck)) host_.ReplyWithReset(ends, segment);
    host_.counters.Add(PortCounter::kDropTcpNoConnection);
  }
}

Listener* Stack::FindListener(const Endpoints& ends) const {
  const wire::IpAddress any = ends.local.is_v4() ? wire::IpAddress::FromV4({}) : wire::IpAddress{};
  auto found = listeners_.find({ends.local, ends.local_port});
  if (found == listeners_.end()) found = listeners_.find({any, ends.local_port});
  return found == listeners_.end() ? nullptr : found->second;
}

void Stack::Transmit(Time now, uint32_t budget) {
  for (uint32_t spent = 0; spent < budget && !turns_.empty();) {
    Tcb& tcb = turns_.front();
    turns_.pop_front();
    const uint32_t used = tcb.connection.Transmit(now, kQuantum);
    spent += std::max(used, 1U);
    if (used == kQuantum) turns_.push_back(tcb);
    Arm(tcb);
    // The final ACK has been sent, so cut TIME-WAIT short if needed to bound memory.
    if (tcb.in_time_wait && time_wait_count_ > host_.settings.max_time_wait) Remove(tcb);
  }
}

void Stack::OnTimer(Time now) {
  while (deadline() <= now) {
    Tcb& tcb = *timers_.begin();
    tcb.timer.unlink();
    tcb.connection.OnTimer(now);
    Update(tcb);
  }
}

void Stack::Update(Tcb& tcb) {
  const State state = tcb.connection.state();
  if (tcb.connection.TakeUserEvent()) {
    Observer* observer = tcb.listener != nullptr ? tcb.listener->observer_ : tcb.observer;
    if (observer != nullptr) observer->OnReady();
  }
  if (!tcb.in_table) return;
  if (state == State::kClosed) return Remove(tcb);
  if (state == State::kTimeWait && !std::exchange(tcb.in_time_wait, true)) ++time_wait_count_;
  if (!tcb.turn.is_linked()) turns_.push_back(tcb);
}

// A timer is never postponed: deadlines move with every ACK, and an early expiry is cheaper.
void Stack::Arm(Tcb& tcb) {
  const Time due = tcb.connection.deadline();
  if (tcb.timer.is_linked() && tcb.armed <= due) return;
  tcb.timer.unlink();
  tcb.armed = due;
  timers_.insert(tcb);
}

void Stack::Remove(Tcb& tcb) {
  tcb.in_table = false;
  tcb.turn.unlink();
  tcb.timer.unlink();
  if (std::exchange(tcb.in_time_wait, false)) --time_wait_count_;
  if (tcb.listener != nullptr) tcb.listener->Dequeue(tcb);
  host_.ip.OnRemoved(tcb.connection.ends());
  table_.erase(table_.find(tcb.connection.ends()));
}

}  // namespace verbsd::tcp
