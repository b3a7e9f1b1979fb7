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
  tcb_->connection.TakeNews();  // The caller knows.
  condition_ = Condition::kBroken;
  tcb_->stack->Update(*tcb_);
}

Listener::Listener(Stack& stack, const wire::IpAddress& address, uint16_t port, size_t backlog)
    : stack_(stack), address_(address), port_(port), backlog_(std::max<size_t>(backlog, 1)) {
  stack_.listeners_[{address_, port_}] = this;
}

Listener::~Listener() {
  stack_.listeners_.erase({address_, port_});
  for (const auto& tcb : std::exchange(waiting_, {})) {
    tcb->listener = nullptr;
    Socket(tcb).Abort();
  }
}

std::unique_ptr<Socket> Listener::Accept() {
  const auto ready = std::ranges::find_if_not(waiting_, IsHalfOpen);
  if (ready == waiting_.end()) return nullptr;
  auto socket = std::make_unique<Socket>(*ready);
  Forget(**ready);
  return socket;
}

// A handshake that has timed out once gives way, so forged SYNs hold the backlog only while they
// keep coming (RFC 4987 3.4).
bool Listener::MakeRoom(Time now) {
  if (waiting_.size() < backlog_) return true;
  const auto oldest = std::ranges::find_if(waiting_, IsHalfOpen);
  if (oldest == waiting_.end() || now - (*oldest)->connection.opened_at() < Rto::kInitial) {
    return false;
  }
  stack_.Remove(**oldest);
  return true;
}

void Listener::Add(std::shared_ptr<Tcb> tcb) {
  tcb->listener = this;
  waiting_.push_back(std::move(tcb));
}

void Listener::Forget(Tcb& tcb) {
  tcb.listener = nullptr;
  std::erase_if(waiting_, [&](const auto& waiting) { return waiting.get() == &tcb; });
}

}  // namespace verbsd::tcp
