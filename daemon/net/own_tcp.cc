#include "daemon/net/own_tcp.h"

#include "datapath/os/log.h"
#include "datapath/os/posix.h"
#include "datapath/stream/iwarp_qp.h"
#include "protocol/failure.h"

namespace verbsd::daemon {
namespace {

using datapath::PauseAll;

tcp::Settings SettingsFor(Duration timeout) {
  const Duration probe_interval = std::max<Duration>(timeout / 3, std::chrono::seconds(1));
  return {.handshake_timeout = timeout,
          .user_timeout = timeout,
          .keep_alive_idle = probe_interval,
          .keep_alive_interval = probe_interval,
          .keep_alive_probes = 2};
}

// Returns a bound socket, to keep the kernel off the port. If that is in use, it picks another.
UniqueFd ReservePort(SocketAddress& address) {
  UniqueFd holder(CheckCall(socket(FamilyOf(address.ip), SOCK_STREAM | SOCK_CLOEXEC, 0),
                            "opening a TCP socket"));
  sockaddr_in6 any = address.ToSockaddr();
  socklen_t size = sizeof any;
  const int result = bind(holder.get(), reinterpret_cast<sockaddr*>(&any), size);
  if (result != 0 && errno == EADDRINUSE && address.port != 0) {
    address.port = 0;
    return ReservePort(address);
  }
  CheckCall(result, "reserving a TCP port");
  CheckCall(getsockname(holder.get(), reinterpret_cast<sockaddr*>(&any), &size), "naming a port");
  address.port = SocketAddress::From(any).value().port;
  return holder;
}

}  // namespace

// Until the stream has a QP, each call comes from the control thread and pauses the home worker.
class OwnTcp::TcpStream final : public datapath::Stream, private tcp::Observer {
 public:
  // It keeps `reservation` open for as long as it lives.
  TcpStream(OwnTcp& tcp, UniqueFd reservation) : tcp_(tcp), reservation_(std::move(reservation)) {}
  ~TcpStream() override {
    if (socket_ != nullptr) Use([this] { socket_.reset(); });
  }

  void Start(const PauseAll& /*all*/, std::unique_ptr<tcp::Socket> socket) {
    socket_ = std::move(socket);
    socket_->set_observer(this);
    SteerTo(tcp_.home());
  }

  size_t Read(MutableBytes out) override {
    return Use([&] { return socket_->Read(out); });
  }
  size_t Write(Bytes bytes) override {
    return Use([&] { return socket_->Write(bytes); });
  }
  void Shutdown() override {
    Use([&] { socket_->Shutdown(); });
  }
  void Abort() override {
    Use([&] { socket_->Abort(); });
  }
  int error() const override {
    return Use([&] { return socket_->error(); });
  }
  Statistics statistics() const override {
    return Use([&] { return socket_->statistics(); });
  }
  size_t segment_size() const override {
    return Use([&] { return socket_->segment_size(); });
  }
  Condition condition() const override { return socket_->condition(); }
  bool preserves_write_boundaries() const override { return true; }
  int startup_fd() const override { return ready_.get(); }

  void HandTo(datapath::IwarpQp& qp) override {
    const PauseAll all(tcp_.workers());
    const datapath::Pause pause(tcp_.workers().OfQp(qp.spec().number));
    qp_ = &qp;
    is_on_worker_ = true;
    ready_ = {};
    if (tcp_.stack(pause).Adopt(*socket_)) SteerTo(pause.worker());
  }
  void LeaveQp() override { qp_ = nullptr; }

 private:
  template <typename Call>
  std::invoke_result_t<Call> Use(Call call) const {
    if (is_on_worker_) return call();
    const datapath::Pause pause(tcp_.home());
    return call();
  }

  void SteerTo(const datapath::Worker& worker) {
    tcp_.shared_.steering.connections[socket_->connection().ends()] = worker.index();
  }

  void OnReady() override {
    if (qp_ != nullptr) return qp_->OnStreamReady();
    if (!is_on_worker_) eventfd_write(ready_.get(), 1);
  }

  OwnTcp& tcp_;
  UniqueFd reservation_;
  UniqueFd ready_ = MakeEventFd();
  datapath::IwarpQp* qp_ = nullptr;
  bool is_on_worker_ = false;
  std::unique_ptr<tcp::Socket> socket_;
};

OwnTcp::OwnTcp(Interface& interface, Duration timeout, const DeviceOnWorker& device)
    : interface_(interface),
      shared_{.secret = Random<tcp::SipKey>(),
              .settings = SettingsFor(timeout),
              .removed{interface.host().loop, [this](const auto& ends) { Unsteer(ends); }}},
      ports_(workers(), [&](const datapath::Pause& pause) {
        return std::make_unique<datapath::TcpPort>(pause->loop, pause->mailbox, device(pause),
                                                   shared_);
      }) {}

std::unique_ptr<datapath::Stream> OwnTcp::Connect(SocketAddress from, const SocketAddress& to,
                                                  uint8_t traffic_class) {
  // The kernel may offer a port that we still hold in TIME-WAIT.
  constexpr int kPortAttempts = 32;
  from.scope = interface_.index();
  for (int attempt = 0; attempt < kPortAttempts; ++attempt) {
    auto stream = std::make_unique<TcpStream>(*this, ReservePort(from));
    const tcp::Endpoints ends{from.ip, to.ip, std::exchange(from.port, 0), to.port};
    if (shared_.steering.connections.contains(ends)) continue;
    const PauseAll all(workers());
    const datapath::Pause pause(home());
    auto socket = stack(pause).Connect(pause->loop.now(), ends, traffic_class);
    if (socket == nullptr) continue;
    stream->Start(all, std::move(socket));
    return stream;
  }
  Refuse(EADDRNOTAVAIL, "no TCP port is free for another connection to ", to.ip.ToString());
}

// A connection that has left one stack may only have moved, or have been opened again.
void OwnTcp::Unsteer(const tcp::Endpoints& ends) {
  const auto found = shared_.steering.connections.find(ends);
  if (found == shared_.steering.connections.end()) return;
  const PauseAll all(workers());
  const datapath::Pause pause(workers()[found->second]);
  if (!stack(pause).HasConnection(ends)) shared_.steering.connections.erase(found);
}

OwnTcp::Listener::Listener(OwnTcp& tcp, const SocketAddress& address, uint8_t traffic_class,
                           IncomingStream::Handler handler)
    : tcp_(tcp),
      port_(address.port),
      traffic_class_(traffic_class),
      handler_(std::move(handler)),
      watch_(tcp.interface_.host().loop, ready_.get(), EPOLLIN | EPOLLET, [this] { Accept(); }),
      retry_(tcp.interface_.host().loop, kNever, [this] { Accept(); }) {
  constexpr size_t kBacklog = 1024;
  const PauseAll all(tcp_.workers());
  listener_ = tcp_.stack(datapath::Pause(tcp_.home())).Listen(address.ip, port_, kBacklog);
  if (listener_ == nullptr) Refuse(EADDRINUSE, "listening on a DPDK port");
  listener_->set_observer(this);
  ++tcp_.shared_.steering.listener_counts[port_];
}

OwnTcp::Listener::~Listener() {
  const PauseAll all(tcp_.workers());
  listener_.reset();
  auto& counts = tcp_.shared_.steering.listener_counts;
  if (--counts[port_] == 0) counts.erase(port_);
}

void OwnTcp::Listener::Accept() {
  std::unique_ptr<TcpStream> stream;
  try {
    stream = std::make_unique<TcpStream>(tcp_, UniqueFd());
  } catch (const std::system_error&) {
    Log(Severity::kWarning, "out of file descriptors: iWARP connections have to wait");
    return retry_.ArmBy(Now() + kAcceptRetry);
  }
  tcp::Endpoints ends;
  {
    const PauseAll all(tcp_.workers());
    std::unique_ptr<tcp::Socket> socket = listener_->Accept();
    if (socket == nullptr) return;
    OnReady();  // Another connection may be waiting.
    socket->set_traffic_class(traffic_class_);
    ends = socket->connection().ends();
    stream->Start(all, std::move(socket));
  }
  const uint32_t scope = ends.local.is_link_local() ? tcp_.interface_.index() : 0;
  handler_({std::move(stream),
            {ends.local, ends.local_port, scope},
            {ends.remote, ends.remote_port, scope}});
}

}  // namespace verbsd::daemon
