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

// RFC 9293 3.3.2. LISTEN is a Listener.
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

// The state machine of one connection. Any call may leave it something to send, which waits for
// Transmit, so that one segment can answer a burst and carry the user's reply.
class Connection {
 public:
  struct Spec {
    Endpoints ends;
    uint8_t traffic_class = 0;
    uint32_t iss = 0;
    uint32_t timestamp_offset = 0;
  };

  // An active open, or with the peer's SYN a passive one.
  Connection(Host& host, Time now, const Spec& spec, const Segment* syn);

  // The user's calls (3.10.2 to 3.10.5).
  size_t Read(MutableBytes out) { return receiver_ ? receiver_->Read(out) : 0; }
  size_t Write(Bytes bytes);
  void Shutdown();
  // The user has gone. What it wrote is still delivered, and what arrives is discarded.
  void Close();
  void Abort(int error);

  void Receive(Time now, const Segment& segment);
  // Returns how much of `budget` it used, in segments.
  uint32_t Transmit(Time now, uint32_t budget);
  void OnTimer(Time now);
  Time deadline() const;

  // Whether a SYN that finds it in TIME-WAIT is sure to be of a later connection (RFC 6191).
  bool IsSupersededBy(const Segment& syn) const;

  // Whether the user has had a reason to look since the last call.
  bool TakeNews() { return std::exchange(news_, false); }

  State state() const { return state_; }
  bool connecting() const { return state_ <= State::kSynReceived; }
  const Endpoints& ends() const { return spec_.ends; }
  Time opened_at() const { return opened_at_; }
  // An errno, or zero.
  int error() const { return error_; }
  size_t readable() const { return receiver_ ? receiver_->readable() : 0; }
  bool peer_has_closed() const { return receiver_ && receiver_->ended(); }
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
  void GiveUp();
  void End(int error);

  // In connection_input.cc.
  void Negotiate(const Segment& syn);
  void Establish(Time now, Seq seq, const Segment& segment);
  void ReceiveInSynSent(Time now, const Segment& segment);
  Drop CheckSequence(Time now, Seq seq, const Segment& segment);
  void OnReset(Time now, Seq seq);
  Drop OnAck(Time now, Seq seq, const Segment& segment);
  void OnText(Time now, Seq seq, const Segment& segment);
  void Challenge(Time now);
  void EnterTimeWait(Time now);
  std::optional<Duration> EchoAge(Time now, const Segment& segment) const;

  Host* host_;
  Spec spec_;
  State state_ = State::kSynSent;
  int error_ = 0;
  // Both exist once the peer's SYN has come.
  std::optional<Sender> sender_;
  std::optional<Receiver> receiver_;

  // What both ends offered.
  bool window_scaling_ = true;
  bool sack_ = true;
  bool timestamps_ = true;
  uint32_t ts_recent_ = 0;

  bool syn_owed_ = true;
  int syn_timeouts_ = 0;
  Time opened_at_;
  Time syn_due_;

  bool shut_down_ = false;
  bool orphan_ = false;
  Time expires_ = kNever;  // The end of the handshake's time, of lingering, or of TIME-WAIT.

  Time last_heard_;
  int keep_alives_ = 0;  // Sent since then.
  Time challenges_since_{};
  int challenges_ = 0;

  bool writer_waits_ = false;
  bool news_ = false;
};

}  // namespace verbsd::tcp
