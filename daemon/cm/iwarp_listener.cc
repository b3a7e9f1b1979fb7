#include "daemon/cm/iwarp_listener.h"

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_connection.h"
#include "daemon/cm/service.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

constexpr size_t kMaxPending = 4096;

}  // namespace

IwarpListener::IwarpListener(CmId& owner) : id_(owner) {
  for (const auto& device : id_.service().devices()) AddDevice(*device);
}

bool IwarpListener::ListensOnIwarp(const Device& device) const {
  return device.transport() == config::Transport::kIwarp && id_.ListensOn(device);
}

bool IwarpListener::ListensOnRoce() const {
  return std::ranges::any_of(id_.service().devices(), [&](const auto& device) {
    return id_.ListensOn(*device) && !ListensOnIwarp(*device);
  });
}

// A program that means to use RoCE may have that TCP port itself, and must not fail because of it.
void IwarpListener::AddDevice(Device& device) {
  if (!ListensOnIwarp(device) || !device.reaches_other_hosts()) return;
  try {
    OpenPorts(dynamic_cast<IwarpDevice&>(device));
  } catch (const std::system_error& failure) {
    if (!ListensOnRoce()) throw;
    Log(Severity::kInfo, "pid ", id_.channel().client().pid,
        ": rdma_listen serves RoCE alone: ", failure.what());
  }
}

void IwarpListener::OpenPorts(const IwarpDevice& device) {
  const Binding& binding = id_.binding();
  const auto on_kernel_stream = [this](IncomingStream incoming) {
    if (!incoming.local.ip.is_loopback()) OnConnection(std::move(incoming));
  };
  if (!kernel_listener_) {
    descriptor_ = id_.channel().client().ChargeFor(Resource::kDescriptors);
    kernel_listener_.emplace(id_.service().loop(), binding.address, binding.afonly,
                             TcpOptions{id_.traffic_class(), device.options().timeout},
                             on_kernel_stream);
  }
  if (device.uses_port_mapper()) directory_ = ListenerDirectory::Share(id_.service());
  if (device.own_tcp() == nullptr) return;
  const auto take = [this, &device](IncomingStream in) { OnConnection(std::move(in), &device); };
  std::list<OwnTcp::Listener>& listeners = own_listeners_[device.id()];
  listeners.emplace_back(*device.own_tcp(), binding.address, id_.traffic_class(), take);
  if (binding.address.ip == wire::IpAddress{} && !binding.afonly) {
    const SocketAddress any_v4{wire::IpAddress::FromV4({}), binding.address.port};
    listeners.emplace_back(*device.own_tcp(), any_v4, id_.traffic_class(), take);
  }
}

bool IwarpListener::CompetesWith(const Binding& socket) const {
  return id_.binding().address.port == socket.address.port && id_.binding().Overlaps(socket);
}

// A listener with no RoCE would hear nobody afterwards, so there the socket fails, as on siw.
bool IwarpListener::YieldPort(const Binding& socket) {
  if (!kernel_listener_ || !CompetesWith(socket)) return false;
  const pid_t pid = id_.channel().client().pid;
  if (!ListensOnRoce()) {
    Log(Severity::kWarning, "pid ", pid, ": its socket cannot have TCP port ", socket.address.port,
        ", which its iWARP listener needs: give one of the two another port");
    return false;
  }
  own_listeners_.clear();
  kernel_listener_.reset();
  directory_.reset();
  descriptor_ = {};
  Log(Severity::kInfo, "pid ", pid,
      ": rdma_listen serves RoCE alone: its own socket wants TCP port ", socket.address.port);
  return true;
}

void IwarpListener::RetakePort(const Binding& socket) {
  if (kernel_listener_ || !CompetesWith(socket)) return;
  for (const auto& device : id_.service().devices()) AddDevice(*device);
  if (!kernel_listener_) return;
  Log(Severity::kInfo, "pid ", id_.channel().client().pid,
      ": rdma_listen serves iWARP again: its socket did not get TCP port ", socket.address.port);
}

void IwarpListener::RemoveDevice(const Device& device) {
  for (PendingList* list : {&awaiting_request_, &requested_}) {
    list->remove_if([&](const Pending& pending) { return pending.local.device == &device; });
  }
  own_listeners_.erase(device.id());
}

// At the limit, the connection that has waited longest for its MPA Request is dropped, so that idle
// connections cannot keep real ones out.
bool IwarpListener::OnConnection(IncomingStream incoming, const Device* owner) {
  const auto local = id_.service().FindLocal(
      [&](const Device& device) { return owner ? &device == owner : ListensOnIwarp(device); },
      incoming.local);
  if (!local) return false;
  const Client& client = id_.channel().client();
  if (id_.service().faults().Loses(client, *local->device, incoming.peer.ip)) return true;
  while (awaiting_request_.size() + requested_.size() >= kMaxPending ||
         !client.WithinQuota(Resource::kHalfOpen) || !client.WithinQuota(Resource::kDescriptors)) {
    local->device->Count(PortCounter::kMpaStartupErrors);
    id_.ReportTurnedAway(*local->device,
                         awaiting_request_.empty() ? incoming.peer : awaiting_request_.front().peer,
                         Cause::kLimit);
    if (awaiting_request_.empty()) return true;
    awaiting_request_.pop_front();
  }
  const iwarp::Options& options = dynamic_cast<IwarpDevice&>(*local->device).options();
  PendingList fresh(1);
  const auto pending = fresh.begin();
  *pending = {*local, incoming.peer, client.ChargeFor(Resource::kHalfOpen),
              client.ChargeFor(Resource::kDescriptors),
              std::make_unique<Handshake>(id_.service().loop(), std::move(incoming.stream),
                                          incoming.local, incoming.peer, options, std::nullopt,
                                          [this, pending] { OnHandshakeDone(pending); })};
  awaiting_request_.splice(awaiting_request_.end(), fresh);
  return true;
}

void IwarpListener::OnHandshakeDone(PendingList::iterator pending) {
  if (pending->handshake->startup().state() == iwarp::Startup::State::kRequested) {
    requested_.splice(requested_.end(), awaiting_request_, pending);
    return PostRequests();
  }
  Device& device = *pending->local.device;
  device.Count(PortCounter::kMpaStartupErrors);
  // Health checks and port scanners connect, and close without a word.
  const bool said_nothing = pending->handshake->startup().state() == iwarp::Startup::State::kClosed;
  id_.ReportTurnedAway(
      device, pending->peer, said_nothing ? Cause::kPeerClosed : Cause::kIncompatible,
      pending->handshake->failure(), said_nothing ? Severity::kInfo : Severity::kWarning);
  awaiting_request_.erase(pending);
}

// Room in the backlog triggers another call, but room in the channel does not. So if the channel is
// full, the waiting requests are rejected.
void IwarpListener::PostRequests() {
  const bool is_channel_full = !id_.channel().has_room();
  while (!requested_.empty() && (is_channel_full || id_.has_room())) {
    Pending pending = std::move(requested_.front());
    requested_.pop_front();
    if (is_channel_full || !id_.channel().client().WithinQuota(Resource::kCmIds)) {
      id_.ReportTurnedAway(*pending.local.device, pending.peer, Cause::kLimit);
      continue;
    }
    id_.PostConnectRequest(pending.local, pending.peer,
                           std::make_unique<IwarpConnection>(std::move(pending.handshake),
                                                             std::move(pending.descriptor)),
                           std::move(pending.half_open));
  }
}

}  // namespace verbsd::daemon
