#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "protocol/tcp/host.h"
#include "protocol/tcp/receiver.h"
#include "protocol/tcp/segment.h"
#include "protocol/tcp/sender.h"
#include "protocol/time.h"

namespace verbsd::tcp {

// The states of RFC 9293 3.3.2, except LISTEN, which class Listener represents.
enum class State : uint8_t {
  kSynSent,
  kSynReceived,
  kEstablished,
  kFinWait1,
  kFinWait2,
  kCloseWait,
  kClosing,
  kLastAck,
  kTimeWait,
  kClosed,
};

// The state machine of one connection. Output waits for Transmit, so that one segment can
// acknowledge a burst and carry the user's reply.
class Connection {
 public:
  struct Spec {
    Endpoints ends;
    uint8_t traffic_class = 0;
    uint32_t iss = 0;
    uint32_t timestamp_offset = 0;
  };

  // Performs an active OPEN, or a passive one if `syn` is the peer's SYN.
  Connection(Host& host, Time now, const Spec& spec, const Segment* syn);

  // These are the user calls SEND, RECEIVE, CLOSE and ABORT (3.10.2 to 3.10.5).
  size_t Read(MutableBytes out) { return receiver_ ? receiver_->Read(out) : 0; }
  size_t Write(Bytes bytes);
  void Shutdown();
  // Orphans the connection: written data is still delivered, and arriving data is discarded.
  void Close();
  void Abort(int error);

  void Receive(Time now, const Segment& segment);
  // Returns how much of `budget` it used, in segments.
  uint32_t Transmit(Time now, uint32_t budget);
  void OnTimer(Time now);
  Time deadline() const;

  // True if the state is TIME-WAIT and `syn` certainly opens a new incarnation (RFC 6191).
  bool IsSupersededBy(const Segment& syn) const;

  // Returns whether there has been an event to signal to the user since the last call.
  bool TakeUserEvent() { return std::exchange(user_event_, false); }

  State state() const { return state_; }
  bool connecting() const { return state_ <= State::kSynReceived; }
  const Endpoints& ends() const { return spec_.ends; }
  Time opened_at() const { return opened_at_; }
  // Returns an errno, or zero.
  int error() const { return error_; }
  size_t readable() const { return receiver_ ? receiver_->readable() : 0; }
  bool peer_has_closed() const { return receiver_ && receiver_->ended(); }
  ByteStream::Statistics statistics() const {
    return sender_ ? sender_->statistics() : ByteStream::Statistics{};
  }
  size_t segment_size() const { return sender_ ? sender_->smss() : kDefaultMss; }

  void set_traffic_class(uint8_t traffic_class) { spec_.traffic_class = traffic_class; }
  void set_host(Host& host);

 private:
  static constexpr uint16_t kDefaultMss = 536;

  // In connection.cc.
  uint16_t LocalMss() const;
  uint32_t TimestampAt(Time now) const;
  void SendSyn(Time now);
  void Send(Time now, Range range);
  void SendAck(Time now);
  Time KeepAliveDeadline() const;
  void TimeOut();
  void End(int error);

  // In connection_input.cc.
  void Negotiate(const Segment& syn);
  void Establish(Time now, Seq seq, const Segment& segment);
  void ReceiveInSynSent(Time now, const Segment& segment);
  Drop CheckSequence(Time now, Seq seq, const Segment& segment);
  void OnReset(Time now, Seq seq);
  Drop OnAck(Time now, Seq seq, const Segment& segment);
  void OnText(Time now, Seq seq, const Segment& segment);
  void SendChallengeAck(Time now);
  void EnterTimeWait(Time now);
  std::optional<Duration> EchoAge(Time now, const Segment& segment) const;

  Host* host_;
  Spec spec_;
  State state_ = State::kSynSent;
  int error_ = 0;
  // Both exist once the peer's SYN has arrived.
  std::optional<Sender> sender_;
  std::optional<Receiver> receiver_;

  // After the handshake, each is true only if both ends offered the option.
  bool window_scaling_ = true;
  bool sack_ = true;
  bool timestamps_ = true;
  uint32_t ts_recent_ = 0;

  bool syn_pending_ = true;
  int syn_timeouts_ = 0;
  Time opened_at_;
  Time syn_due_;

  bool shut_down_ = false;
  bool orphan_ = false;
  Time expires_ = kNever;  // The handshake, linger or TIME-WAIT timeout.

  Time last_received_at_;
  int keep_alives_ = 0;  // The keep-alive probes sent since the last segment arrived.
  Time challenges_since_{};
  int challenges_ = 0;

  bool writer_waits_ = false;
  bool user_event_ = false;
};

}  // namespace verbsd::tcp
