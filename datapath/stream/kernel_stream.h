#pragma once

#include <list>
#include <optional>

#include "datapath/os/event_loop.h"
#include "datapath/stream/stream.h"

namespace verbsd::datapath {

// Names one end of a stream within the daemon. The other end differs in the lowest bit.
using LocalEnd = uint64_t;

// The kernel's stream sockets that one worker watches.
class KernelSockets {
 public:
  explicit KernelSockets(EventLoop& loop) : loop_(loop) {}

  // While there are any, a busy worker has to poll its event loop.
  bool empty() const { return in_use_ == 0 && lingering_.empty(); }
  // Returns the QP that has this end of a local stream, if it is on this worker.
  IwarpQp* QpWith(LocalEnd end) const;

 private:
  friend class KernelStream;

  struct Lingering {
    UniqueFd socket;
    std::optional<EventLoop::Watch> watch;
  };

  void Linger(UniqueFd socket);

  EventLoop& loop_;
  size_t in_use_ = 0;
  absl::flat_hash_map<LocalEnd, IwarpQp*> local_ends_;
  std::list<Lingering> lingering_;  // These have outlived their QPs. The oldest is first.
};

// A non-blocking stream socket: TCP, or a Unix socket between two QPs of this daemon.
class KernelStream final : public Stream {
 public:
  explicit KernelStream(UniqueFd socket, std::optional<LocalEnd> local_end = {})
      : socket_(std::move(socket)), local_end_(local_end) {}
  ~KernelStream() override;

  size_t Read(MutableBytes out) override;
  size_t Write(Bytes bytes) override;
  void Shutdown() override;
  void Abort() override;
  Condition condition() const override { return condition_; }
  int error() const override { return error_; }
  Statistics statistics() const override;
  size_t segment_size() const override;
  void EndSegmentsWithWrites() override { ends_segments_ = is_tcp_; }

  int startup_fd() const override { return socket_.get(); }
  void HandTo(IwarpQp& qp) override;
  void LeaveQp() override;

 private:
  UniqueFd socket_;
  std::optional<LocalEnd> local_end_;
  KernelSockets* sockets_ = nullptr;  // This is null until a QP has the stream.
  IwarpQp* qp_ = nullptr;
  std::optional<EventLoop::Watch> watch_;
  Condition condition_ = Condition::kOpen;
  int error_ = 0;
  size_t segment_size_ = UINT16_MAX;
  bool drained_ = false;  // Until epoll says otherwise, a read would be a wasted system call.
  // After a hang-up or urgent data, a short read may leave something for which no edge will come.
  bool may_read_short_ = false;
  bool is_tcp_ = false;
  bool ends_segments_ = false;
};

}  // namespace verbsd::datapath
