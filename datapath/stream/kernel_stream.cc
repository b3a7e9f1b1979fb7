#include "datapath/stream/kernel_stream.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <climits>

#include "datapath/stream/iwarp_qp.h"

namespace verbsd::datapath {
namespace {

constexpr uint32_t kStreamEvents = EPOLLIN | EPOLLPRI | EPOLLOUT | EPOLLRDHUP | EPOLLET;

// Discards any input. Returns true once the peer has acknowledged all that we wrote, or never will.
bool IsDoneLingering(int tcp) {
  int unacknowledged = 0;
  const ssize_t count = recv(tcp, nullptr, INT_MAX, MSG_TRUNC);
  return count == 0 || (count < 0 && errno != EAGAIN) ||
         ioctl(tcp, SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
}

std::optional<size_t> SegmentSizeOf(int socket) {
  int mss = 0;
  socklen_t size = sizeof mss;
  if (getsockopt(socket, IPPROTO_TCP, TCP_MAXSEG, &mss, &size) != 0) return std::nullopt;
  return mss;
}

}  // namespace

// A closed socket answers any data with a reset, and forgets what it had yet to send. Those
// requests have completed, so the worker keeps the socket until they are delivered. TCP's own
// timeout bounds that. No limit counts these descriptors, so the oldest is closed to make room.
void KernelSockets::Linger(UniqueFd socket) {
  constexpr size_t kMaxLingering = 128;
  if (lingering_.size() == kMaxLingering) lingering_.pop_front();
  const auto entry = lingering_.emplace(lingering_.end());
  entry->socket = std::move(socket);
  try {
    entry->watch.emplace(loop_, entry->socket.get(), kStreamEvents, [this, entry] {
      if (IsDoneLingering(entry->socket.get())) lingering_.erase(entry);
    });
  } catch (const std::system_error&) {
    lingering_.erase(entry);
  }
}

IwarpQp* KernelSockets::QpWith(LocalEnd end) const {
  const auto found = local_ends_.find(end);
  return found != local_ends_.end() ? found->second : nullptr;
}

KernelStream::~KernelStream() {
  if (!watch_) return;
  watch_.reset();
  --sockets_->in_use_;
  if (local_end_) sockets_->local_ends_.erase(*local_end_);
  if (!is_tcp_ || condition_ != Condition::kOpen || IsDoneLingering(socket_.get())) return;
  Shutdown();
  sockets_->Linger(std::move(socket_));
}

size_t KernelStream::Read(MutableBytes out) {
  if (drained_ || condition_ != Condition::kOpen) return 0;
  const ssize_t count = recv(socket_.get(), out.data(), out.size(), 0);
  if (count > 0 || (count < 0 && errno == EAGAIN)) {
    drained_ = watch_ && !may_read_short_ && count < std::ssize(out);
    return static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
  if (count < 0 && error_ == 0) error_ = errno;
  condition_ = error_ == 0 ? Condition::kEnded : Condition::kBroken;
  return 0;
}

// A failure is left for Read to report, after what has arrived: that may be a Terminate.
size_t KernelStream::Write(Bytes bytes) {
  const int flags = MSG_NOSIGNAL | (ends_segments_ ? MSG_EOR : 0);
  const ssize_t count = send(socket_.get(), bytes.data(), bytes.size(), flags);
  if (count >= 0) return static_cast<size_t>(count);
  if (errno != EAGAIN && error_ == 0) error_ = errno;
  if (error_ != 0 && condition_ == Condition::kEnded) condition_ = Condition::kBroken;
  return 0;
}

void KernelStream::Shutdown() { shutdown(socket_.get(), SHUT_WR); }

// With a linger time of zero, the kernel sends a reset when the socket is closed.
void KernelStream::Abort() {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  condition_ = Condition::kBroken;
  error_ = ECONNABORTED;
}

// A socket keeps these after it has timed out. Linux counts the SYN as an acknowledged byte.
ByteStream::Statistics KernelStream::statistics() const {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  const uint64_t sent = info.tcpi_bytes_sent - info.tcpi_bytes_retrans;
  return {.acknowledged = info.tcpi_bytes_acked,
          .in_flight = sent - std::min<uint64_t>(sent, info.tcpi_bytes_acked),
          .has_unsent = info.tcpi_notsent_bytes != 0,
          .is_window_closed =
              size > offsetof(tcp_info, tcpi_snd_wnd) && info.tcpi_snd_wnd < info.tcpi_snd_mss,
          .segments = info.tcpi_segs_out,
          .retransmissions = info.tcpi_total_retrans};
}

// The size changes with the path's MTU and the peer's window, which matters only to alignment.
size_t KernelStream::segment_size() const {
  return ends_segments_ ? SegmentSizeOf(socket_.get()).value_or(segment_size_) : segment_size_;
}

void KernelStream::HandTo(IwarpQp& qp) {
  const std::optional<size_t> mss = SegmentSizeOf(socket_.get());
  is_tcp_ = mss.has_value();
  segment_size_ = mss.value_or(segment_size_);
  qp_ = &qp;
  sockets_ = &qp.sockets();
  watch_.emplace(sockets_->loop_, socket_.get(), kStreamEvents, [this] {
    const uint32_t events = watch_->ready_events();
    may_read_short_ |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR | EPOLLPRI)) != 0;
    if (may_read_short_ || (events & EPOLLIN)) drained_ = false;
    if (qp_ != nullptr) qp_->OnStreamReady();
  });
  ++sockets_->in_use_;
  if (!local_end_) return;
  sockets_->local_ends_[*local_end_] = &qp;
  qp.SetPeerEnd(*local_end_ ^ 1);
}

void KernelStream::LeaveQp() {
  qp_ = nullptr;
  if (local_end_) sockets_->local_ends_.erase(*local_end_);
}

}  // namespace verbsd::datapath
