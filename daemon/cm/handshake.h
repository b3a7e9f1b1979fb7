#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "daemon/net/socket_address.h"
#include "datapath/os/event_loop.h"
#include "datapath/stream/stream.h"
#include "protocol/evidence.h"
#include "protocol/iwarp/startup.h"

namespace verbsd::daemon {

// Runs the MPA startup phase (RFC 5044 7.1.2) on the control thread, until the peer's MPA Request
// or Reply frame arrives or the timeout expires. It also makes the stream visible to captures.
class Handshake {
 public:
  // Only the initiator passes `terms`. `on_done` is called once, and may destroy this object.
  Handshake(EventLoop& loop, std::unique_ptr<datapath::Stream> stream, const SocketAddress& local,
            const SocketAddress& peer, const iwarp::Options& options,
            const std::optional<iwarp::ConnectParams>& terms, std::function<void()> on_done);
  // Answers a pending MPA Request with the Rejected Connection bit (RFC 5044 7.1.1).
  ~Handshake();

  iwarp::Startup& startup() { return startup_; }
  bool awaits_reply() const { return on_done_ && startup_.has_sent_frame(); }
  // Replaces `on_done`, which must not have been called yet.
  void Redirect(std::function<void()> on_done) { on_done_ = std::move(on_done); }
  // These return the errno and the log message of a handshake that has failed.
  int error() const;
  std::string failure() const;
  Evidence DescribeWait() const;

  bool has_stream() const { return stream_ != nullptr; }
  std::unique_ptr<datapath::Stream> TakeStream() { return std::move(stream_); }

 private:
  void Finish();

  std::unique_ptr<datapath::Stream> stream_;
  iwarp::Startup startup_;
  const Time started_ = Now();
  std::function<void()> on_done_;
  std::optional<EventLoop::Watch> watch_;
  std::optional<EventLoop::Timeout> timeout_;
};

}  // namespace verbsd::daemon
