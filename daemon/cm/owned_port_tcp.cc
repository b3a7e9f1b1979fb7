#include "daemon/cm/owned_port_tcp.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <list>

#include "daemon/cm/id.h"
#include "daemon/control/random.h"
#include "daemon/control/refusal.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;
using datapath::TcpTeam;

// The kernel may offer a port that we still hold in TIME-WAIT.
constexpr int kPortAttempts = 32;

bool IsOnOwnedPort(const Device& device) {
  return device.is_iwarp() && device.link_kind() == config::LinkKind::kDpdk;
}

tcp::Settings SettingsFor(Duration timeout) {
  const Duration probe_interval = std::max<Duration>(timeout / 3, 1s);
  return {.handshake_timeout = timeout,
          .user_timeout = timeout,
          .keep_alive_idle = probe_interval,
          .keep_alive_interval = probe_interval,
          .keep_alive_probes = 2};
}

// A bound socket keeps the kernel off the port, which is `address`'s if it is free, or else
// another.
UniqueFd ReservePort(SocketAddress& address) {
  UniqueFd holder(CheckCall(socket(FamilyOf(address.ip), SOCK_STREAM | SOCK_CLOEXEC, 0),
                            "opening a TCP socket"));
  sockaddr_in6 any = address.ToSockaddr();
  socklen_t size = sizeof any;
  const int result = bind(holder.get(), reinterpret_cast<sockaddr*>(&any), size);
  if (result != 0 && errno == EADDRINUSE && std::exchange(address.port, 0) != 0) {
    return ReservePort(address);
  }
  CheckCall(result, "reserving a TCP port");
  CheckCall(getsockname(holder.get(), reinterpret_cast<sockaddr*>(&any), &size), "naming a port");
  address.port = SocketAddress::From(any).value().port;
  return holder;
}

// Passes on what one of our listeners accepts.
class Acceptor {
 public:
  Acceptor(EventLoop& loop, TcpTeam& team, const Device& device, const SocketAddress& address,
           uint8_t traffic_class, std::function<void(StreamSource::Incoming)> take)
      : loop_(loop),
        device_(device),
        listener_(team, address.ip, address.port, traffic_class),
        take_(std::move(take)),
        watch_(loop, listener_.fd(), EPOLLIN | EPOLLET, [this] { Accept(); }) {}

 private:
  void Accept() {
    std::optional<TcpTeam::Listener::Accepted> accepted;
    try {
      accepted = listener_.Accept();
    } catch (const std::system_error&) {
      Log(Severity::kWarning, "out of file descriptors: iWARP connections have to wait");
      retry_.emplace(loop_, Now() + 100ms, [this] { Accept(); });
    }
    if (!accepted) return;
    const tcp::Endpoints& ends = accepted->ends;
    const uint32_t scope = ends.local.is_link_local() ? device_.interface_index() : 0;
    take_({std::move(accepted->stream),
           {ends.local, ends.local_port, scope},
           {ends.remote, ends.remote_port, scope}});
  }

  EventLoop& loop_;
  const Device& device_;
  TcpTeam::Listener listener_;
  std::function<void(StreamSource::Incoming)> take_;
  EventLoop::Watch watch_;
  std::optional<EventLoop::Alarm> retry_;
};

struct Listeners final : StreamSource::Listener {
  // It holds the port, and takes what comes from this host or by another interface.
  std::unique_ptr<StreamSource::Listener> kernel;
  std::list<Acceptor> ours;
};

}  // namespace

TcpTeam& OwnedPortTcp::TeamOf(const Device& device) {
  const auto poller = std::ranges::find_if(devices_, [&](const auto& other) {
    return other->netdev() == device.netdev() && other->has_link();
  });
  if (poller == devices_.end()) Refuse(ENETDOWN, device.name(), " has no port");
  Entry& entry = teams_[(*poller)->number()];
  if (entry.team == nullptr) {
    entry.team = std::make_unique<TcpTeam>(
        device.workers(),
        datapath::TcpPort::Spec{(*poller)->number(), device.number(), Random<tcp::SipKey>(),
                                SettingsFor(device.iwarp_settings().timeout)});
    entry.ended.emplace(loop_, entry.team->ended_fd(), EPOLLIN | EPOLLET,
                        [&entry] { entry.team->ForgetEnded(); });
  }
  return *entry.team;
}

std::unique_ptr<StreamSource::Listener> OwnedPortTcp::Listen(
    const Binding& binding, const Tuning& tuning, std::function<void(Incoming)> on_incoming) {
  auto listeners = std::make_unique<Listeners>();
  listeners->kernel = kernel_.Listen(binding, tuning, on_incoming);

  std::vector<SocketAddress> addresses{binding.address};
  if (binding.address.ip == wire::IpAddress{} && !binding.one_family) {
    addresses.push_back({wire::IpAddress::FromV4({}), binding.address.port});
  }
  absl::flat_hash_set<TcpTeam*> served;
  for (const auto& device : devices_) {
    if (!IsOnOwnedPort(*device) || !binding.owner->ListensOn(*device)) continue;
    TcpTeam& team = TeamOf(*device);
    if (!served.insert(&team).second) continue;
    for (const SocketAddress& address : addresses) {
      listeners->ours.emplace_back(loop_, team, *device, address, tuning.traffic_class,
                                   on_incoming);
    }
  }
  return listeners;
}

std::unique_ptr<datapath::Stream> OwnedPortTcp::Connect(const SocketAddress& from,
                                                        const SocketAddress& to,
                                                        const Tuning& tuning) {
  const auto device = std::ranges::find_if(
      devices_, [&](const auto& each) { return IsOnOwnedPort(*each) && each->Has(from); });
  const bool to_this_host =
      to.ip.is_loopback() ||
      std::ranges::any_of(devices_, [&](const auto& each) { return each->Has(to); });
  if (device == devices_.end() || to_this_host) return kernel_.Connect(from, to, tuning);

  SocketAddress source = from;
  source.scope = (*device)->interface_index();
  for (int attempt = 0; attempt < kPortAttempts; ++attempt, source.port = 0) {
    UniqueFd reservation = ReservePort(source);
    auto stream = TeamOf(**device).Connect({source.ip, to.ip, source.port, to.port},
                                           tuning.traffic_class, std::move(reservation));
    if (stream != nullptr) return stream;
  }
  Refuse(EADDRNOTAVAIL, "no TCP port is free for another connection to ", to.ip.ToString());
}

}  // namespace verbsd::daemon
