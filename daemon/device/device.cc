#include "daemon/device/device.h"

#include <algorithm>
#include <bit>

#include "daemon/diagnosis/counter_review.h"
#include "datapath/os/log.h"
#include "protocol/failure.h"

namespace verbsd::daemon {

Device::Device(Spec spec, const Capabilities& capabilities)
    : spec_(std::move(spec)),
      capabilities_(capabilities),
      announced_up_(interface().netdev_is_up()),
      announced_gids_(gids()),
      worker_counters_(workers().size()),
      incidents_(name(), interface().host().loop, [this](const datapath::Inquiry& inquiry) {
        const wire::IpAddress& peer = inquiry.incident.peer;
        investigator_.Investigate(inquiry,
                                  !reaches_other_hosts() || peer.is_loopback() || IsLocal(peer));
      }) {}

datapath::WorkerDevice Device::On(const Pause& pause) {
  return {id(), interface().On(pause), worker_counters_[pause.worker().index()], incidents_};
}

uint64_t Device::capability_flags() const {
  return IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_SRQ_RESIZE |
         IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS |
         capabilities_.device_flags;
}

std::optional<uint8_t> Device::GidIndex(const wire::IpAddress& address) const {
  const auto found = std::ranges::find(gids(), address);
  if (found == gids().end() || address.is_unspecified()) return std::nullopt;
  return static_cast<uint8_t>(found - gids().begin());
}

bool Device::Has(const SocketAddress& address) const {
  const bool elsewhere = address.ip.is_link_local() && address.scope != 0 &&
                         address.scope != static_cast<uint32_t>(interface().index());
  return !elsewhere && GidIndex(address.ip);
}

ibv_mtu Device::active_mtu() const {
  return static_cast<ibv_mtu>(IBV_MTU_256 + std::countr_zero(interface().state().active_mtu / 256));
}

bool Device::IsLocal(const wire::IpAddress& address) const {
  if (GidIndex(address)) return true;
  const Pause pause(workers()[0]);
  return pause->roce.PortOwning(address, interface().On(pause)) != nullptr;
}

void Device::Reach(const AddressPair& ends) {
  const wire::IpAddress& destination = ends.destination;
  if (destination.is_multicast() || IsLocal(destination)) return;
  if (!reaches_other_hosts()) {
    Refuse(ENETUNREACH, destination.ToString(), " is on another host, and ", name(),
           " reaches only this one: start `verbsd --netdev IF` to reach others");
  }
  if (!wire::ImpliedMac(destination) && !interface().next_hops().Track(ends)) {
    Refuse(ENETUNREACH, "there is no route to ", destination.ToString(), " through ",
           interface().name());
  }
}

void Device::AnnounceChanges() {
  const auto announce = [&](ibv_event_type event) {
    for (Observer& observer : observers_) observer.OnPortEvent(event);
  };
  if (std::exchange(announced_gids_, gids()) != gids()) announce(IBV_EVENT_GID_CHANGE);
  if (announced_up_ == is_up()) return;
  announced_up_ = is_up();
  if (!is_up()) Count(PortCounter::kLinkDowned);
  Log(Severity::kInfo, name(), ": the port is ", is_up() ? "up" : "down");
  announce(is_up() ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

void Device::ReviewIncidents() {
  const datapath::Counters before = std::exchange(reviewed_counters_, ReadCounters());
  ReviewCounters(before, reviewed_counters_, incidents_);
  incidents_.log().Flush(Now());
}

datapath::Counters Device::ReadCounters() {
  interface().CountOverruns();
  datapath::Counters sum = own_counters_;
  for (const datapath::Counters& counters : worker_counters_) {
    sum.port += counters.port;
    sum.device += counters.device;
  }
  return sum;
}

}  // namespace verbsd::daemon
