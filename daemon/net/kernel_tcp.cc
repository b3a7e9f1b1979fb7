#include "daemon/net/kernel_tcp.h"

#include <netinet/tcp.h>

#include "datapath/os/log.h"
#include "datapath/stream/kernel_stream.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;
using datapath::KernelStream;

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void Set(const UniqueFd& socket, int level, int option, int64_t value) {
  const int narrow = static_cast<int>(value);
  CheckCall(setsockopt(socket.get(), level, option, &narrow, sizeof narrow), "tuning a TCP socket");
}

// Accepted sockets inherit these options from their listener.
UniqueFd OpenSocket(const wire::IpAddress& ip, const TcpOptions& options) {
  UniqueFd tcp(CheckCall(socket(FamilyOf(ip), SOCK_STREAM | kFlags, 0), "opening a TCP socket"));
  Set(tcp, SOL_SOCKET, SO_REUSEADDR, 1);
  Set(tcp, IPPROTO_TCP, TCP_NODELAY, 1);
  Set(tcp, IPPROTO_IP, IP_TOS, options.traffic_class);
  if (!ip.is_v4()) Set(tcp, IPPROTO_IPV6, IPV6_TCLASS, options.traffic_class);
  const int64_t probe_seconds = std::max<int64_t>(options.timeout / 3s, 1);
  Set(tcp, SOL_SOCKET, SO_KEEPALIVE, 1);
  Set(tcp, IPPROTO_TCP, TCP_KEEPIDLE, probe_seconds);
  Set(tcp, IPPROTO_TCP, TCP_KEEPINTVL, probe_seconds);
  Set(tcp, IPPROTO_TCP, TCP_USER_TIMEOUT, options.timeout / 1ms);
  return tcp;
}

// `call` is bind or connect.
int CallWith(auto call, const UniqueFd& socket, const SocketAddress& address) {
  const sockaddr_in6 any = address.ToSockaddr();
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any);
}

}  // namespace

KernelTcpListener::KernelTcpListener(EventLoop& loop, const SocketAddress& address, bool v6_only,
                                     const TcpOptions& options, IncomingStream::Handler handler)
    : loop_(loop), socket_(OpenSocket(address.ip, options)), handler_(std::move(handler)) {
  const std::string doing = absl::StrCat("listening on TCP port ", address.port);
  if (!address.ip.is_v4()) Set(socket_, IPPROTO_IPV6, IPV6_V6ONLY, v6_only);
  CheckCall(CallWith(bind, socket_, address), doing);
  CheckCall(listen(socket_.get(), SOMAXCONN), doing);
  Resume();
}

void KernelTcpListener::Resume() {
  watch_.emplace(loop_, socket_.get(), EPOLLIN, [this] { Accept(); });
}

void KernelTcpListener::Accept() {
  sockaddr_in6 local{}, peer{};
  socklen_t size = sizeof peer;
  UniqueFd tcp(accept4(socket_.get(), reinterpret_cast<sockaddr*>(&peer), &size, kFlags));
  if (!tcp && (errno == EMFILE || errno == ENFILE)) {
    Log(Severity::kWarning, "out of file descriptors: iWARP connections have to wait");
    watch_.reset();
    retry_.ArmBy(Now() + kAcceptRetry);
  }
  size = sizeof local;
  if (!tcp || getsockname(tcp.get(), reinterpret_cast<sockaddr*>(&local), &size) != 0) return;
  handler_({std::make_unique<KernelStream>(std::move(tcp)), SocketAddress::From(local).value(),
            SocketAddress::From(peer).value()});
}

std::unique_ptr<datapath::Stream> ConnectKernelTcp(const SocketAddress& from,
                                                   const SocketAddress& to,
                                                   const TcpOptions& options) {
  UniqueFd tcp = OpenSocket(to.ip, options);
  if (CallWith(bind, tcp, from) == 0 && (CallWith(connect, tcp, to) == 0 || errno == EINPROGRESS)) {
    return std::make_unique<KernelStream>(std::move(tcp));
  }
  if (from.port == 0 || (errno != EADDRINUSE && errno != EADDRNOTAVAIL)) {
    CheckCall(-1, "connecting to " + to.ip.ToString());
  }
  return ConnectKernelTcp({from.ip, 0, from.scope}, to, options);
}

bool IsTcpPortTaken(const SocketAddress& address) {
  const UniqueFd probe(socket(FamilyOf(address.ip), SOCK_STREAM | kFlags, 0));
  return probe && CallWith(bind, probe, address) != 0 && errno == EADDRINUSE;
}

bool IsV6OnlyByDefault() {
  const UniqueFd probe(socket(AF_INET6, SOCK_STREAM | kFlags, 0));
  int v6_only = 0;
  socklen_t size = sizeof v6_only;
  return getsockopt(probe.get(), IPPROTO_IPV6, IPV6_V6ONLY, &v6_only, &size) == 0 && v6_only != 0;
}

std::array<std::unique_ptr<datapath::Stream>, 2> MakeLocalStreams() {
  std::array<int, 2> ends{};
  CheckCall(socketpair(AF_UNIX, SOCK_STREAM | kFlags, 0, ends.data()), "making a local stream");
  static datapath::LocalEnd first_end = 0;
  first_end += 2;
  return {std::make_unique<KernelStream>(UniqueFd(ends[0]), first_end),
          std::make_unique<KernelStream>(UniqueFd(ends[1]), first_end + 1)};
}

}  // namespace verbsd::daemon
