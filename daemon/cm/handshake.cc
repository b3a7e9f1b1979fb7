#include "daemon/cm/handshake.h"

#include "datapath/stream/captured_stream.h"

namespace verbsd::daemon {

using State = iwarp::Startup::State;

// The initiator sends an MPA Request, and the responder waits for it (RFC 5044 7.1.2, rules 1-3).
Handshake::Handshake(EventLoop& loop, std::unique_ptr<datapath::Stream> stream,
                     const SocketAddress& local, const SocketAddress& peer,
                     const iwarp::Options& options,
                     const std::optional<iwarp::ConnectParams>& terms,
                     std::function<void()> on_done)
    : stream_(std::make_unique<datapath::CapturedStream>(
          std::move(stream), datapath::StreamPosition{local.ip, peer.ip, local.port, peer.port},
          terms.has_value())),
      startup_(terms ? iwarp::Startup(*stream_, options, *terms)
                     : iwarp::Startup(*stream_, options)),
      on_done_(std::move(on_done)) {
  watch_.emplace(loop, stream_->startup_fd(), EPOLLIN | EPOLLOUT | EPOLLET, [this] {
    if (startup_.Poll() != State::kWaiting) Finish();
  });
  timeout_.emplace(loop, Now() + options.timeout, [this] { Finish(); });
}

Handshake::~Handshake() {
  if (startup_.state() == State::kRequested) startup_.Reject({});
}

void Handshake::Finish() {
  watch_.reset();
  timeout_.reset();
  std::exchange(on_done_, nullptr)();
}

int Handshake::error() const {
  if (startup_.state() == State::kWaiting) return ETIMEDOUT;
  if (stream_->condition() == ByteStream::Condition::kBroken) return stream_->error();
  return startup_.state() == State::kClosed ? ECONNRESET : EPROTO;
}

// A stream takes the MPA frame only once TCP has connected.
Evidence Handshake::DescribeWait() const {
  return {
      .by_elimination = startup_.has_sent_frame() ? Cause::kNotAccepted : Cause::kTcpPortFiltered,
      .since = started_};
}

std::string Handshake::failure() const {
  if (startup_.state() == State::kWaiting) return "the peer's MPA frame did not come in time";
  if (stream_->condition() != ByteStream::Condition::kBroken) return startup_.failure();
  return std::generic_category().message(error());
}

}  // namespace verbsd::daemon
