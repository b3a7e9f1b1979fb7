#include "daemon/control/server.h"

#include <grp.h>

#include <fstream>

#include <absl/strings/escaping.h>

#include "datapath/os/log.h"
#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/socket.h"

namespace verbsd::daemon {
namespace {

void SetSocketPermissions(const config::Settings& settings, const char* socket) {
  const std::string& name = settings.socket_group;
  const std::string doing = "giving the socket to group " + name;
  if (!name.empty()) {
    const group* found = getgrnam(name.c_str());
    if (found == nullptr) throw std::runtime_error(doing + ": there is no such group");
    CheckCall(chown(socket, geteuid(), found->gr_gid), doing);
  }
  const mode_t without_group = settings.is_private ? 0600 : 0666;
  CheckCall(chmod(socket, name.empty() ? without_group : 0660), "opening the socket to clients");
}

UniqueFd Listen(const std::filesystem::path& dir, const config::Settings& settings) {
  const std::string doing = "listening in " + dir.string();
  sockaddr_un address{};
  CheckCall(abi::SocketAddress(dir.c_str(), address) ? 0 : -1, doing);
  UniqueFd listener(
      CheckCall(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), doing));
  unlink(address.sun_path);
  CheckCall(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            doing);
  SetSocketPermissions(settings, address.sun_path);
  CheckCall(listen(listener.get(), SOMAXCONN), doing);
  return listener;
}

Client Identify(const UniqueFd& socket, Quotas& quotas) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  CheckCall(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size),
            "identifying a client");
  std::string command;
  std::getline(std::ifstream(absl::StrCat("/proc/", credentials.pid, "/comm")), command, '\0');
  if (command.ends_with('\n')) command.pop_back();
  return {credentials.pid, credentials.uid, absl::CHexEscape(command), &quotas};
}

}  // namespace

Server::Server(EventLoop& loop, const std::filesystem::path& runtime_dir,
               const config::Settings& settings, Quotas& quotas, Opener opener)
    : loop_(loop),
      path_(runtime_dir / abi::kSocketName),
      quotas_(quotas),
      opener_(std::move(opener)),
      is_private_(settings.is_private),
      listener_(Listen(runtime_dir, settings)),
      watch_(loop, listener_.get(), EPOLLIN, [this] { Accept(); }) {}

Server::~Server() {
  unlink(path_.c_str());
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  connections_.clear();
}

ObjectCounts Server::CountObjects() const {
  ObjectCounts counts;
  for (const auto& [fd, connection] : connections_) {
    if (connection->session) connection->session->CountObjects(counts);
  }
  return counts;
}

Listing Server::ListFor(const Client& reader) const {
  Listing listing;
  for (const auto& [fd, connection] : connections_) {
    Session* session = connection->session.get();
    if (session != nullptr && reader.MaySee(connection->client)) session->List(listing);
  }
  return listing;
}

void Server::CloseSessionsOf(uint16_t device) {
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  absl::erase_if(connections_, [&](const auto& entry) {
    return entry.second->session && entry.second->session->DependsOn(device);
  });
}

void Server::Accept() {
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (fd < 0) {
    if (errno != EMFILE && errno != ENFILE) return;
    Log(Severity::kWarning, "out of file descriptors: a client was turned away");
    spare_ = {};
    close(accept(listener_.get(), nullptr, nullptr));
    spare_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
    return;
  }
  UniqueFd socket(fd);
  Client client = Identify(socket, quotas_);
  // An operator is not charged, and so can always connect to see who has used up a limit.
  if (!client.is_operator() && !client.WithinQuota(Resource::kClients)) return;

  auto connection = std::make_unique<Connection>();
  connection->socket = std::move(socket);
  connection->charge = client.ChargeFor(Resource::kClients, client.is_operator() ? 0 : 1);
  connection->client = std::move(client);
  connection->watch.emplace(loop_, fd, EPOLLIN, [this, fd] {
    const auto while_serving = interrupt_timer_.InterruptBlockingCalls();
    if (!Serve(*connections_.at(fd))) Close(fd);
  });
  connections_[fd] = std::move(connection);
}

void Server::Close(int fd) {
  Connection& connection = *connections_.at(fd);
  connection.watch.reset();
  const auto wait = connection.session ? connection.session->Dismantle() : std::nullopt;
  if (!wait) return void(connections_.erase(fd));
  connection.closing.emplace(loop_, Now() + *wait, [this, fd] {
    const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
    Close(fd);
  });
}

bool Server::Serve(Connection& connection) {
  Exchange exchange;
  std::array<uint8_t, abi::kMaxBody> body;
  abi::Descriptors fds;
  const ssize_t size = abi::ReceiveMessage(connection.socket.get(), exchange.request, body, fds);
  const int error = errno;
  for (size_t i = 0; i < fds.count; ++i) exchange.received_fds.emplace_back(fds.fds[i]);
  // A private daemon has one user, and also takes the descriptors of leases.
  if (!is_private_ &&
      !screen_.Screen(exchange.received_fds, connection.client, connection.charge)) {
    return false;
  }
  if (size < 0 && error != EBADMSG) return error == EAGAIN;

  const uint64_t serial = exchange.request.serial;
  if (exchange.request.version != abi::kVersion || size < 0) {
    ++bad_requests_;
    exchange.reply.error = size < 0 ? EBADMSG : EPROTO;
    Log(Severity::kWarning, "pid ", connection.client.pid, " sent ",
        size < 0 ? "a malformed request"
                 : absl::StrCat("a request of ABI version ", exchange.request.version,
                                ", and this daemon has ", abi::kVersion));
  } else {
    exchange.body = Bytes(body).first(static_cast<size_t>(size));
    Dispatch(connection, exchange);
  }

  exchange.reply.serial = serial;
  for (const UniqueFd& fd : exchange.owned_fds) exchange.borrowed_fds.push_back(fd.get());
  // A client has at most one request outstanding, so a full socket means that it is broken.
  return abi::SendMessage(connection.socket.get(), exchange.reply, exchange.response,
                          exchange.borrowed_fds);
}

void Server::Dispatch(Connection& connection, Exchange& exchange) {
  try {
    if (connection.session) return connection.session->Handle(exchange);
    connection.session = opener_(exchange, connection.client);
  } catch (const std::exception& failure) {
    const auto* refusal = dynamic_cast<const std::system_error*>(&failure);
    const int error = refusal != nullptr ? refusal->code().value() : ENOMEM;
    const bool for_device = exchange.request.call == abi::Call::kUverbs;
    exchange = {.reply = {.error = error}};
    // Sessions and quotas log their own refusals, and devices and quotas count theirs.
    if (refusal != nullptr && (connection.session || error == ENOMEM)) {
      if (!for_device && (error == EINVAL || error == ENOENT)) ++bad_requests_;
      return;
    }
    ++bad_requests_;
    Log(Severity::kWarning, "pid ", connection.client.pid, ": ", failure.what());
  }
}

}  // namespace verbsd::daemon
