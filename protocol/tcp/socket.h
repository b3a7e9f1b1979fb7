#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/tcp/stack.h"

// What a stack's users hold.
namespace verbsd::tcp {

class Socket final : public ByteStream {
 public:
  explicit Socket(std::shared_ptr<Tcb> tcb) : tcb_(std::move(tcb)) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() override;

  size_t Read(MutableBytes out) override;
  size_t Write(Bytes bytes) override;
  void Shutdown() override;
  void Abort() override;

  Condition condition() const override { return condition_; }
  int error() const override { return connection().error(); }
  size_t segment_size() const override { return connection().segment_size(); }
  bool keeps_records() const override { return true; }

  // It hears when the handshake ends, when there is more to read, when there is room after a short
  // Write, and when the connection ends.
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

// A port in LISTEN. Its end resets the connections that have not been accepted.
class Listener {
 public:
  Listener(Stack& stack, const wire::IpAddress& address, uint16_t port, size_t backlog);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // The oldest connection whose handshake is over. Null if there is none.
  std::unique_ptr<Socket> Accept();
  void set_observer(Observer* observer) { observer_ = observer; }

 private:
  friend class Stack;

  bool MakeRoom(Time now);
  void Add(std::shared_ptr<Tcb> tcb);
  void Forget(Tcb& tcb);

  Stack& stack_;
  wire::IpAddress address_;
  uint16_t port_;
  size_t backlog_;
  Observer* observer_ = nullptr;
  std::vector<std::shared_ptr<Tcb>> waiting_;  // Half open or not, the oldest first.
};

}  // namespace verbsd::tcp
