#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "daemon/net/socket_address.h"
#include "datapath/os/event_loop.h"
#include "datapath/stream/stream.h"
#include "protocol/iwarp/startup.h"

namespace verbsd::daemon {

// Lets `verbsctl capture` and `verbsctl debug` see a stream.
std::unique_ptr<datapath::Stream> Captured(std::unique_ptr<datapath::Stream> stream,
                                           const SocketAddress& local, const SocketAddress& peer,
                                           bool initiator);

// Runs MPA's startup on the control thread, until the peer's frame has come or the time is up.
class Handshake {
 public:
  // With terms it is the initiator. `on_outcome` is called once, and may destroy it.
  Handshake(EventLoop& loop, std::unique_ptr<datapath::Stream> stream,
            const iwarp::Options& options, const std::optional<iwarp::ConnectParams>& terms,
            std::function<void()> on_outcome);
  Handshake(const Handshake&) = delete;
  Handshake& operator=(const Handshake&) = delete;
  // Rejects a request that has had no answer.
  ~Handshake();

  iwarp::Startup& startup() { return startup_; }
  // For one that has failed: the errno, and the cause in words.
  int error() const;
  std::string failure() const;

  std::unique_ptr<datapath::Stream> TakeStream() { return std::move(stream_); }

 private:
  void Finish();

  std::unique_ptr<datapath::Stream> stream_;
  iwarp::Startup startup_;
  std::function<void()> on_outcome_;
  std::optional<EventLoop::Watch> watch_;
  std::optional<EventLoop::Timeout> timeout_;
};

}  // namespace verbsd::daemon
