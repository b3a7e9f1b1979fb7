#include "datapath/kernel_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "datapath/worker.h"

namespace verbsd::datapath {

KernelStream::~KernelStream() {
  if (worker_ != nullptr) worker_->Unwatch(socket_.get());
}

size_t KernelStream::Read(MutableBytes out) {
  if (drained_ || condition_ != Condition::kOpen) return 0;
  const ssize_t count = recv(socket_.get(), out.data(), out.size(), 0);
  if (count > 0 || (count < 0 && errno == EAGAIN)) {
    // The end of the stream brings no edge of its own if it came with the last bytes.
    drained_ = worker_ != nullptr && !hung_up_ && count < std::ssize(out);
    return static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
  if (count < 0 && error_ == 0) error_ = errno;
  condition_ = error_ == 0 ? Condition::kEnded : Condition::kBroken;
  return 0;
}

// A failure is left for Read to report, after what has arrived: that may be a Terminate.
size_t KernelStream::Write(Bytes bytes) {
  const ssize_t count = send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count >= 0) return static_cast<size_t>(count);
  if (errno != EAGAIN && error_ == 0) error_ = errno;
  if (error_ != 0 && condition_ == Condition::kEnded) condition_ = Condition::kBroken;
  return 0;
}

void KernelStream::Shutdown() { shutdown(socket_.get(), SHUT_WR); }

// The reset goes when the socket is closed.
void KernelStream::Abort() {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  condition_ = Condition::kBroken;
  error_ = ECONNABORTED;
}

void KernelStream::HandTo(Qp& qp) {
  int mss = 0;
  socklen_t size = sizeof mss;
  if (getsockopt(socket_.get(), IPPROTO_TCP, TCP_MAXSEG, &mss, &size) == 0) segment_size_ = mss;
  worker_ = &qp.context().worker();
  worker_->Watch(socket_.get(), [this, &qp](uint32_t events) {
    hung_up_ |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    if (hung_up_ || (events & EPOLLIN)) drained_ = false;
    qp.OnStreamNews();
  });
}

}  // namespace verbsd::datapath
