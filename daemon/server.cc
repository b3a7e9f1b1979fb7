#include "daemon/server.h"

#include <sys/epoll.h>

#include "datapath/log.h"
#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/socket.h"

namespace verbsd::daemon {
namespace {

// As with /dev/infiniband, anyone may connect. The runtime folder's mode can narrow that.
UniqueFd Listen(const std::filesystem::path& dir) {
  const std::string doing = "listening in " + dir.string();
  sockaddr_un address{};
  CheckCall(abi::SocketAddress(dir.c_str(), address) ? 0 : -1, doing);
  UniqueFd listener(
      CheckCall(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), doing));
  unlink(address.sun_path);
  CheckCall(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            doing);
  CheckCall(chmod(address.sun_path, 0666), doing);
  CheckCall(listen(listener.get(), SOMAXCONN), doing);
  return listener;
}

}  // namespace

Server::Server(EventLoop& loop, const std::filesystem::path& runtime_dir, Opener opener)
    : loop_(loop),
      path_(runtime_dir / abi::kSocketName),
      opener_(std::move(opener)),
      listener_(Listen(runtime_dir)),
      watch_(loop, listener_.get(), EPOLLIN, [this] { Accept(); }) {}

Server::~Server() { unlink(path_.c_str()); }

void Server::AddTo(Census& census) const {
  for (const auto& [fd, connection] : connections_) {
    if (connection.session) connection.session->AddTo(census);
  }
}

void Server::Accept() {
  const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (fd < 0) {
    if (errno != EMFILE && errno != ENFILE) return;
    Log(Severity::kWarning, "out of file descriptors: a client was turned away");
    spare_ = {};
    close(accept(listener_.get(), nullptr, nullptr));
    spare_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
    return;
  }
  ucred credentials{};
  socklen_t size = sizeof credentials;
  getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size);

  Connection& connection = connections_[fd];
  connection.socket = UniqueFd(fd);
  connection.peer = {credentials.pid, credentials.uid};
  connection.watch.emplace(loop_, fd, EPOLLIN, [this, fd] {
    if (!Serve(connections_.at(fd))) connections_.erase(fd);
  });
}

bool Server::Serve(Connection& connection) {
  Exchange exchange;
  std::array<uint8_t, abi::kMaxBody> body;
  abi::Descriptors fds;
  const ssize_t size = abi::ReceiveMessage(connection.socket.get(), exchange.request, body, fds);
  const int error = errno;
  for (size_t i = 0; i < fds.count; ++i) exchange.received.emplace_back(fds.fds[i]);
  if (size < 0 && error != EBADMSG) return error == EAGAIN;

  if (exchange.request.version != abi::kVersion || size < 0) {
    ++bad_requests_;
    exchange.reply.error = size < 0 ? EBADMSG : EPROTO;
    Log(Severity::kWarning, "pid ", connection.peer.pid, " sent ",
        size < 0 ? "a malformed request" : "a request from a shim of another version");
  } else {
    exchange.body = Bytes(body).first(static_cast<size_t>(size));
    Dispatch(connection, exchange);
  }

  for (const UniqueFd& fd : exchange.given) exchange.lent.push_back(fd.get());
  // A client has one request outstanding, so a socket that is full has a client that is broken.
  return abi::SendMessage(connection.socket.get(), exchange.reply, exchange.response,
                          exchange.lent);
}

void Server::Dispatch(Connection& connection, Exchange& exchange) {
  try {
    if (connection.session) return connection.session->Handle(exchange);
    connection.session = opener_(exchange, connection.peer);
  } catch (const std::exception& failure) {
    const auto* refusal = dynamic_cast<const std::system_error*>(&failure);
    exchange = {.reply = {.error = refusal != nullptr ? refusal->code().value() : ENOMEM}};
    if (connection.session) return;
    ++bad_requests_;
    Log(Severity::kWarning, "pid ", connection.peer.pid, ": ", failure.what());
  }
}

}  // namespace verbsd::daemon
