#include "daemon/control/server.h"

#include <grp.h>
#include <poll.h>

#include <fstream>

#include <absl/strings/escaping.h>

#include "daemon/control/capacity.h"
#include "datapath/os/log.h"
#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/socket.h"

namespace verbsd::daemon {
namespace {

constexpr Duration kAcceptPause = std::chrono::milliseconds(100);
constexpr Duration kStallCheck = std::chrono::milliseconds(10);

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
  const std::filesystem::path path = dir / abi::kSocketName;
  UniqueFd listener(
      CheckCall(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), doing));
  unlink(path.c_str());
  CheckCall(abi::CallAtSocket(bind, listener.get(), dir.c_str()), doing);
  SetSocketPermissions(settings, path.c_str());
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

int ErrnoOf(const std::exception& failure) {
  const auto* refusal = dynamic_cast<const std::system_error*>(&failure);
  return refusal != nullptr ? refusal->code().value() : ENOMEM;
}

// Returns a reply with the failure's errno, and a reason that the shim shows to its user.
Exchange RefusalFor(const std::exception& failure, std::string reason) {
  reason.resize(std::min(reason.size(), abi::kMaxBody));
  return {.reply = {.error = ErrnoOf(failure)}, .response = {reason.begin(), reason.end()}};
}

}  // namespace

// What one read of a client's socket gives.
struct Server::Message {
  explicit Message(int socket) {
    abi::Descriptors received;
    const ssize_t size = abi::ReceiveMessage(socket, request, buffer, received);
    error = size < 0 ? errno : 0;
    body = Bytes(buffer).first(std::max<ssize_t>(size, 0));
    for (size_t i = 0; i < received.count; ++i) descriptors.emplace_back(received.fds[i]);
  }
  Message(Message&&) = delete;

  abi::Request request;
  std::array<uint8_t, abi::kMaxBody> buffer;
  Bytes body;
  std::vector<UniqueFd> descriptors;
  int error;
};

Server::Server(EventLoop& loop, const std::filesystem::path& runtime_dir,
               const config::Settings& settings, Quotas& quotas, Opener opener)
    : loop_(loop),
      path_(runtime_dir / abi::kSocketName),
      quotas_(quotas),
      opener_(std::move(opener)),
      is_private_(settings.is_private),
      listener_(Listen(runtime_dir, settings)) {
  WatchListener();
}

Server::~Server() {
  unlink(path_.c_str());
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  for (const auto& [fd, connection] : connections_) {
    if (connection->session) connection->session->OnDaemonStopping();
  }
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

bool Server::IsOpen(uint16_t device) const {
  return std::ranges::any_of(connections_, [&](const auto& entry) {
    pollfd hang_up{.fd = entry.first, .events = POLLRDHUP};
    const Session* session = entry.second->session.get();
    return session != nullptr && session->DependsOn(device) && poll(&hang_up, 1, 0) != 1;
  });
}

void Server::CloseSessionsOf(uint16_t device) {
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  absl::erase_if(connections_, [&](const auto& entry) {
    return entry.second->session && entry.second->session->DependsOn(device);
  });
}

void Server::CloseFailedSessions() {
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  std::vector<int> failed;
  for (const auto& [fd, connection] : connections_) {
    if (connection->watch && connection->session && connection->session->has_failed()) {
      failed.push_back(fd);
    }
  }
  for (const int fd : failed) Close(fd);
}

void Server::WatchListener() {
  watch_.emplace(loop_, listener_.get(), EPOLLIN, [this] { Accept(); });
}

void Server::Accept() {
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  const auto accept = [this] {
    return UniqueFd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  UniqueFd socket = accept();
  if (!socket && !IsShortage(errno)) return;
  try {
    CheckCall(socket.get(), "accepting a connection");
    Admit(socket);
  } catch (const std::exception& failure) {
    if (!socket) {
      spare_ = {};
      socket = accept();
    }
    TurnAway(socket, failure);
    socket = {};
  }
  if (!spare_) spare_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
  // With no spare descriptor, a client that cannot be accepted would keep this thread spinning.
  if (spare_) return;
  watch_.reset();
  accept_again_.emplace(loop_, Now() + kAcceptPause, [this] { WatchListener(); });
}

// It takes the socket only if it succeeds.
void Server::Admit(UniqueFd& socket) {
  const int fd = socket.get();
  auto connection = std::make_unique<Connection>();
  const Client& client = connection->client = Identify(socket, quotas_);
  // An operator is not charged, and so can always connect to see who has used up a limit.
  connection->charge = client.ChargeFor(Resource::kClients, client.is_operator() ? 0 : 1);
  connection->watch.emplace(loop_, fd, EPOLLIN, [this, fd] { Serve(fd); });
  connection->socket = std::move(socket);
  connections_[fd] = std::move(connection);
}

void Server::TurnAway(const UniqueFd& socket, const std::exception& failure) {
  Exchange refusal = ExplainShortage("a new client", failure);
  refusal.reply.serial = abi::kFirstSerial;
  abi::SendMessage(socket.get(), refusal.reply, refusal.response, {});
  // Closing with its request unread would give the client ECONNRESET ahead of the reply.
  shutdown(socket.get(), SHUT_RD);
  recv(socket.get(), nullptr, 0, 0);
}

void Server::Close(int fd) {
  Connection& connection = *connections_.at(fd);
  connection.watch.reset();
  const auto wait = connection.session ? connection.session->Dismantle() : std::nullopt;
  if (!wait) {
    connection.session.reset();
    // The connection outlasts a stalled thread, so that its user's limit bounds such threads.
    const auto& screening = connection.stalled_screening;
    if (!screening || !screening->is_running()) return void(connections_.erase(fd));
  }
  connection.timer.emplace(loop_, Now() + wait.value_or(kStallCheck), [this, fd] {
    const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
    Close(fd);
  });
}

void Server::Serve(int fd) {
  const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
  Connection& connection = *connections_.at(fd);
  if (connection.stalled_screening) return Close(fd);
  const auto message = std::make_shared<Message>(fd);
  // A private daemon has one user, and also takes the descriptors of leases.
  if (!is_private_) connection.stalled_screening = screen_.Screen({message, &message->descriptors});
  if (connection.stalled_screening) return AnswerLater(connection, message);
  if (!Answer(connection, *message)) Close(fd);
}

// Only a hang-up is watched for meanwhile, so a connection can stall only one thread.
void Server::AnswerLater(Connection& connection, const std::shared_ptr<Message>& message) {
  connection.watch->SetEvents(EPOLLRDHUP);
  connection.timer.emplace(loop_, Now() + kStallCheck, [this, &connection, message] {
    if (connection.stalled_screening->is_running()) {
      return connection.timer->ArmBy(Now() + kStallCheck);
    }
    const auto interrupting = interrupt_timer_.InterruptBlockingCalls();
    connection.stalled_screening = nullptr;
    connection.watch->SetEvents(EPOLLIN);
    if (!Answer(connection, *message)) Close(connection.socket.get());
  });
}

bool Server::Answer(Connection& connection, Message& message) {
  const int error = message.error;
  if (error != 0 && error != EBADMSG && error != EMFILE) return error == EAGAIN;

  Exchange exchange{message.request, message.body, std::move(message.descriptors)};
  if (error == EMFILE) {
    exchange = ExplainShortage(
        absl::StrCat("pid ", connection.client.pid),
        std::system_error(error, std::generic_category(), "receiving a descriptor"));
  } else if (error == EBADMSG || exchange.request.version != abi::kVersion) {
    ++bad_requests_;
    exchange.reply.error = error == EBADMSG ? EBADMSG : EPROTO;
    Log(Severity::kWarning, "pid ", connection.client.pid, " sent ",
        error == EBADMSG ? "a malformed request"
                         : absl::StrCat("a request of ABI version ", exchange.request.version,
                                        ", and this daemon has ", abi::kVersion));
  } else {
    Dispatch(connection, exchange);
  }

  exchange.reply.serial = message.request.serial;
  for (const UniqueFd& fd : exchange.owned_fds) exchange.borrowed_fds.push_back(fd.get());
  // A client has at most one request outstanding, so a full socket means that it is broken.
  if (abi::SendMessage(connection.socket.get(), exchange.reply, exchange.response,
                       exchange.borrowed_fds)) {
    return true;
  }
  if (errno != EPIPE && errno != ECONNRESET) {
    const std::string why = std::generic_category().message(errno);
    Log(Severity::kWarning, "pid ", connection.client.pid, " cannot be sent its reply: ", why);
  }
  return false;
}

void Server::Dispatch(Connection& connection, Exchange& exchange) {
  try {
    if (connection.session) return connection.session->Handle(exchange);
    connection.session = opener_(exchange, connection.client);
  } catch (const std::exception& failure) {
    const int error = ErrnoOf(failure);
    if (IsShortage(error)) {
      exchange = ExplainShortage(absl::StrCat("pid ", connection.client.pid), failure);
      return;
    }
    // Sessions log their own refusals, and devices count theirs.
    if (connection.session) {
      const bool for_device = exchange.request.call == abi::Call::kUverbs;
      if (!for_device && (error == EINVAL || error == ENOENT)) ++bad_requests_;
      exchange = {.reply = {.error = error}};
      return;
    }
    ++bad_requests_;
    Log(Severity::kWarning, "pid ", connection.client.pid, ": ", failure.what());
    exchange = RefusalFor(failure, failure.what());
  }
}

Exchange Server::ExplainShortage(const std::string& who, const std::exception& failure) {
  std::string reason = failure.what();
  if (dynamic_cast<const LimitReached*>(&failure) == nullptr) {
    reason = ExplainFailure(failure);
    ++shortages_;
    Log(Severity::kWarning, who, " was refused: ", reason);
  }
  return RefusalFor(failure, reason);
}

}  // namespace verbsd::daemon
