#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "datapath/os/posix.h"
#include "datapath/stream/stream.h"

namespace verbsd::datapath {

class Worker;

// A non-blocking stream socket: TCP, or a Unix socket between two QPs of this daemon.
class KernelStream final : public Stream {
 public:
  explicit KernelStream(UniqueFd socket) : socket_(std::move(socket)) {}
  KernelStream(const KernelStream&) = delete;
  KernelStream& operator=(const KernelStream&) = delete;
  ~KernelStream() override;

  size_t Read(MutableBytes out) override;
  size_t Write(Bytes bytes) override;
  void Shutdown() override;
  void Abort() override;
  Condition condition() const override { return condition_; }
  int error() const override { return error_; }
  size_t segment_size() const override { return segment_size_; }

  int startup_fd() const override { return socket_.get(); }
  void HandTo(Qp& qp) override;

 private:
  void Remember(const std::shared_ptr<UniqueFd>& orphan);

  UniqueFd socket_;
  Worker* worker_ = nullptr;
  Condition condition_ = Condition::kOpen;
  int error_ = 0;
  size_t segment_size_ = UINT16_MAX;
  bool drained_ = false;  // Until epoll says otherwise, a read would be a wasted system call.
  // A read stops at the end of the stream or at urgent data, and no edge comes for what is left.
  bool reads_short_ = false;
  bool is_tcp_ = false;
};

}  // namespace verbsd::datapath
