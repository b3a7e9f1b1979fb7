#include "daemon/cm/handshake.h"

#include <sys/epoll.h>

#include "datapath/stream/captured_stream.h"

namespace verbsd::daemon {

using State = iwarp::Startup::State;

std::unique_ptr<datapath::Stream> Captured(std::unique_ptr<datapath::Stream> stream,
                                           const SocketAddress& local, const SocketAddress& peer,
                                           bool initiator) {
  return std::make_unique<datapath::CapturedStream>(
      std::move(stream), datapath::StreamPosition{local.ip, peer.ip, local.port, peer.port},
      initiator);
}

Handshake::Handshake(EventLoop& loop, std::unique_ptr<datapath::Stream> stream,
                     const iwarp::Options& options,
                     const std::optional<iwarp::ConnectParams>& terms,
                     std::function<void()> on_outcome)
    : stream_(std::move(stream)),
      startup_(terms ? iwarp::Startup(*stream_, options, *terms)
                     : iwarp::Startup(*stream_, options)),
      on_outcome_(std::move(on_outcome)) {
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
  std::exchange(on_outcome_, nullptr)();
}

int Handshake::error() const {
  if (startup_.state() == State::kWaiting) return ETIMEDOUT;
  if (stream_->condition() == ByteStream::Condition::kBroken) return stream_->error();
  return startup_.state() == State::kClosed ? ECONNRESET : EPROTO;
}

std::string Handshake::failure() const {
  if (startup_.state() == State::kWaiting) return "the peer's MPA frame did not come in time";
  if (stream_->condition() != ByteStream::Condition::kBroken) return startup_.failure();
  return std::generic_category().message(error());
}

}  // namespace verbsd::daemon
