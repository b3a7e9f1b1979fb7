#include "protocol/tcp/socket.h"

#include <algorithm>
#include <cerrno>

namespace verbsd::tcp {
namespace {

bool IsHalfOpen(const std::shared_ptr<Tcb>& tcb) { return tcb->connection.connecting(); }

}  // namespace

Socket::~Socket() {
  tcb_->observer = nullptr;
  tcb_->connection.Close();
  tcb_->stack->Update(*tcb_);
}

size_t Socket::Read(MutableBytes out) {
  const size_t size = tcb_->connection.Read(out);
  if (size > 0) {
    tcb_->stack->Update(*tcb_);
  } else if (condition_ == Condition::kOpen && connection().readable() == 0) {
    if (error() != 0) condition_ = Condition::kBroken;
    if (connection().peer_has_closed()) condition_ = Condition::kEnded;
  }
  return size;
}

// A failure is left for Read to report, after what has arrived.
size_t Socket::Write(Bytes bytes) {
  const size_t size = tcb_->connection.Write(bytes);
  if (size > 0) tcb_->stack->Update(*tcb_);
  if (error() != 0 && condition_ == Condition::kEnded) condition_ = Condition::kBroken;
  return size;
}

void Socket::Shutdown() {
  tcb_->connection.Shutdown();
  tcb_->stack->Update(*tcb_);
}

void Socket::Abort() {
  tcb_->connection.Abort(ECONNABORTED);
  tcb_->connection.TakeUserEvent();  // The caller needs no notification.
  condition_ = Condition::kBroken;
  tcb_->stack->Update(*tcb_);
}

Listener::Listener(Stack& stack, const wire::IpAddress& address, uint16_t port, size_t backlog)
    : stack_(stack), address_(address), port_(port), backlog_(std::max<size_t>(backlog, 1)) {
  stack_.listeners_[{address_, port_}] = this;
}

Listener::~Listener() {
  stack_.listeners_.erase({address_, port_});
  for (const auto& tcb : std::exchange(accept_queue_, {})) {
    tcb->listener = nullptr;
    Socket(tcb).Abort();
  }
}

std::unique_ptr<Socket> Listener::Accept() {
  const auto ready = std::ranges::find_if_not(accept_queue_, IsHalfOpen);
  if (ready == accept_queue_.end()) return nullptr;
  auto socket = std::make_unique<Socket>(*ready);
  Dequeue(**ready);
  return socket;
}

// A full backlog recycles the oldest half-open connection that has timed out once, so a SYN flood
// fills it only while the flood lasts (RFC 4987 3.4).
bool Listener::MakeRoom(Time now) {
  if (accept_queue_.size() < backlog_) return true;
  const auto oldest = std::ranges::find_if(accept_queue_, IsHalfOpen);
  if (oldest == accept_queue_.end() || now - (*oldest)->connection.opened_at() < Rto::kInitial) {
    return false;
  }
  stack_.Remove(**oldest);
  return true;
}

void Listener::Dequeue(Tcb& tcb) {
  tcb.listener = nullptr;
  std::erase_if(accept_queue_, [&](const auto& waiting) { return waiting.get() == &tcb; });
}

}  // namespace verbsd::tcp
