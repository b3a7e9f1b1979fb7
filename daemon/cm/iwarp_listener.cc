#include "daemon/cm/iwarp_listener.h"

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_connection.h"
#include "daemon/cm/service.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

constexpr size_t kMaxPending = 4096;

}  // namespace

IwarpListener::IwarpListener(CmId& owner) : id_(owner) { ServeNewDevices(); }

void IwarpListener::ServeNewDevices() {
  if (port_) return;
  for (const auto& device : id_.service().devices()) {
    if (!device->is_iwarp() || !id_.ListensOn(*device)) continue;
    // One source serves all devices.
    if (StreamSource* source = id_.service().SourceOf(*device)) {
      OpenPort(*source, *device);
      return;
    }
  }
}

// A program that means to use RoCE may have that TCP port itself, and must not fail for it.
void IwarpListener::OpenPort(StreamSource& source, const Device& device) {
  try {
    port_ = source.Listen(id_.binding(), id_.tuning(device), [this](auto incoming) {
      if (!incoming.local.ip.is_loopback()) Take(std::move(incoming));
    });
  } catch (const std::system_error& failure) {
    const bool has_roce = std::ranges::any_of(id_.service().devices(), [&](const auto& other) {
      return !other->is_iwarp() && id_.ListensOn(*other);
    });
    if (!has_roce) throw;
    Log(Severity::kInfo, "pid ", id_.channel().peer().pid,
        ": rdma_listen serves RoCE alone: ", failure.what());
  }
}

// When there are too many, the one that has been silent for longest makes room, so that idle
// connections cannot keep real ones out.
bool IwarpListener::Take(StreamSource::Incoming incoming) {
  const auto local = FindLocal(
      id_.service().devices(),
      [&](const Device& device) { return device.is_iwarp() && id_.ListensOn(device); },
      incoming.local);
  if (!local) return false;
  const Peer& user = id_.channel().peer();
  while (silent_.size() + requested_.size() >= kMaxPending || !user.MayTake(Resource::kHalfOpen)) {
    local->device->Count(PortCounter::kMpaStartupErrors);
    if (silent_.empty()) return true;
    silent_.pop_front();
  }
  auto stream = Tapped(std::move(incoming.stream), incoming.local, incoming.peer, false);
  List fresh(1);
  const auto pending = fresh.begin();
  *pending = {*local, incoming.peer, user.Take(Resource::kHalfOpen),
              std::make_unique<Handshake>(id_.service().loop(), std::move(stream),
                                          OptionsOf(*local->device), std::nullopt,
                                          [this, pending] { OnOutcome(pending); })};
  silent_.splice(silent_.end(), fresh);
  return true;
}

void IwarpListener::OnOutcome(List::iterator pending) {
  if (pending->handshake->startup().state() == iwarp::Startup::State::kRequested) {
    requested_.splice(requested_.end(), silent_, pending);
    return Offer();
  }
  Device& device = *pending->local.device;
  device.Count(PortCounter::kMpaStartupErrors);
  Log(Severity::kWarning, device.name(), ": a connection from ", pending->peer.ip.ToString(), ": ",
      pending->handshake->failure());
  silent_.erase(pending);
}

// Only room in the backlog brings another call, so a channel that is full rejects them.
void IwarpListener::Offer() {
  if (!id_.channel().has_room()) requested_.clear();
  while (!requested_.empty() && id_.has_room()) {
    Pending pending = std::move(requested_.front());
    requested_.pop_front();
    if (!id_.channel().peer().MayTake(Resource::kCmIds)) continue;
    id_.Spawn(pending.local, pending.peer,
              std::make_unique<IwarpConnection>(std::move(pending.handshake)),
              std::move(pending.half_open));
  }
}

}  // namespace verbsd::daemon
