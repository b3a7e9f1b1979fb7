#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/tcp/stack.h"

namespace verbsd::tcp {

class Socket final : public ByteStream {
 public:
  explicit Socket(std::shared_ptr<Tcb> tcb) : tcb_(std::move(tcb)) {}
  Socket(Socket&&) = delete;
  ~Socket() override;

  size_t Read(MutableBytes out) override;
  size_t Write(Bytes bytes) override;
  void Shutdown() override;
  void Abort() override;

  Condition condition() const override { return condition_; }
  int error() const override { return connection().error(); }
  Statistics statistics() const override { return connection().statistics(); }
  size_t segment_size() const override { return connection().segment_size(); }
  bool preserves_write_boundaries() const override { return true; }

  // The observer is notified when the handshake ends, when there is more to read, when there is
  // room after a short Write, and when the connection ends.
  void set_observer(Observer* observer) { tcb_->observer = observer; }
  void set_traffic_class(uint8_t traffic_class) {
    tcb_->connection.set_traffic_class(traffic_class);
  }
  const Connection& connection() const { return tcb_->connection; }

 private:
  friend class Stack;

  std::shared_ptr<Tcb> tcb_;
  Condition condition_ = Condition::kOpen;
};

// A TCP port in the LISTEN state. Destroying it resets the connections that were not accepted.
class Listener {
 public:
  Listener(Stack& stack, const wire::IpAddress& address, uint16_t port, size_t backlog);
  Listener(Listener&&) = delete;
  ~Listener();

  // Returns the oldest established connection, or null if there is none.
  std::unique_ptr<Socket> Accept();
  void set_observer(Observer* observer) { observer_ = observer; }

 private:
  friend class Stack;

  bool MakeRoom(Time now);
  void Dequeue(Tcb& tcb);

  Stack& stack_;
  wire::IpAddress address_;
  uint16_t port_;
  size_t backlog_;
  Observer* observer_ = nullptr;
  std::vector<std::shared_ptr<Tcb>> accept_queue_;  // Oldest first, half-open ones included.
};

}  // namespace verbsd::tcp
