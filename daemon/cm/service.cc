#include "daemon/cm/service.h"

#include <sys/epoll.h>

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_connection.h"
#include "daemon/cm/iwarp_listener.h"
#include "daemon/cm/roce_connection.h"
#include "daemon/control/random.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {

// Joins a device's connection manager to its port and to the listeners.
class CmService::Agent final : public roce::cm::Manager::Host {
 public:
  Agent(CmService& service, Device& device)
      : service_(service), device_(device), manager_(*this, device.guid()) {}

  roce::cm::Manager& manager() { return manager_; }

  void Send(const wire::Flow& flow, const wire::Mad& mad) override { device_.SendMad(flow, mad); }
  uint32_t Random() override { return daemon::Random(); }
  ibv_mtu active_mtu() const override { return device_.active_mtu(); }

  Verdict OnRequest(roce::cm::Connection& connection) override {
    Bytes private_data = connection.peer_terms().private_data;
    const auto header = Take<wire::IpCmHeader>(private_data);
    const wire::Flow& flow = connection.path().flow;
    const LocalAddress local{&device_, header.Restore(header.destination), flow.source};
    const SocketAddress peer{header.Restore(header.source), header.source_port};
    // The header must agree with the packet, so that nobody can pose as a local process.
    const bool from_this_host = service_.IsLocalGid(flow.destination);
    const auto agrees = [&](const wire::IpAddress& claimed, const wire::IpAddress& seen) {
      return claimed == seen || (claimed.is_loopback() && from_this_host);
    };
    if (!header.is_valid() || !agrees(local.ip, flow.source) || !agrees(peer.ip, flow.destination))
      return {};

    CmId* listener = service_.ports_.FindListener(connection.service_id(), local.ip);
    if (listener == nullptr || listener->datagram() != connection.datagram() ||
        !listener->ListensOn(device_)) {
      return {};
    }
    if (!listener->has_room()) return {.busy = true};
    const Peer& user = listener->channel().peer();
    if (!user.MayTake(Resource::kCmIds) || !user.MayTake(Resource::kHalfOpen)) return {};
    auto request = std::make_unique<RoceConnection>(connection);
    const Verdict verdict{.user = request.get()};
    listener->Spawn(local, peer, std::move(request), user.Take(Resource::kHalfOpen));
    return verdict;
  }

 private:
  CmService& service_;
  Device& device_;
  roce::cm::Manager manager_;
};

CmService::CmService(EventLoop& loop, const Devices& devices, Netlink& netlink)
    : loop_(loop),
      devices_(devices),
      netlink_(netlink),
      ended_watch_(loop, ended_fd_.get(), EPOLLIN | EPOLLET, [this] { OnStreamsEnded(); }) {}

CmService::~CmService() = default;

roce::cm::Manager& CmService::manager(const Device& device) {
  while (agents_.size() <= device.number())
    agents_.push_back(std::make_unique<Agent>(*this, *devices_[agents_.size()]));
  return agents_[device.number()]->manager();
}

bool CmService::IsLocalGid(const wire::IpAddress& gid) const {
  return std::ranges::any_of(devices_,
                             [&](const auto& device) { return device->GidIndex(gid).has_value(); });
}

bool CmService::IsLocal(const SocketAddress& address) const {
  return FindLocal(
             devices_, [](const Device&) { return true; }, address)
      .has_value();
}

StreamSource* CmService::SourceOf(const Device& device) {
  return device.link_kind() == config::LinkKind::kNone ? nullptr : &tcp_;
}

std::function<void()> CmService::WatchStream(uint32_t id, IwarpConnection& connection) {
  streams_[id] = &connection;
  return [this, id] {
    const std::lock_guard lock(ended_mutex_);
    ended_.push_back(id);
    eventfd_write(ended_fd_.get(), 1);
  };
}

void CmService::OnStreamsEnded() {
  std::vector<uint32_t> ended;
  {
    const std::lock_guard lock(ended_mutex_);
    ended.swap(ended_);
  }
  for (const uint32_t id : ended) {
    if (const auto found = streams_.find(id); found != streams_.end()) found->second->CheckEnded();
  }
}

// The library keeps these in an int.
uint32_t CmService::NewNumber() {
  do {
    last_number_ = last_number_ % INT32_MAX + 1;
  } while (ids_.contains(last_number_));
  return last_number_;
}

CmId& CmService::CreateId(CmChannel& channel, uint16_t space, bool datagram) {
  const uint32_t number = NewNumber();
  CmId& id = *(ids_[number] = std::make_unique<CmId>(*this, channel, number, space, datagram));
  channel.Adopt(id);
  return id;
}

CmId* CmService::FindId(uint32_t number) const {
  const auto found = ids_.find(number);
  return found != ids_.end() ? found->second.get() : nullptr;
}

void CmService::DestroyId(CmId& id) {
  resolving_.erase(&id);
  ids_.erase(id.number());
}

void CmService::OnDevicesAdded() {
  for (const auto& [number, id] : ids_) {
    try {
      if (IwarpListener* listener = id->iwarp_listener()) listener->ServeNewDevices();
    } catch (const std::system_error& failure) {
      Log(Severity::kWarning, "pid ", id->channel().peer().pid,
          ": its listener cannot hear a new iWARP device: ", failure.what());
    }
  }
}

void CmService::Receive(const datapath::ReceivedMad& received) {
  Device& device = *devices_[received.port];
  device.KeepBehindData(received.mad);
  if (const Drop drop = manager(device).Receive(Now(), received.flow, received.mad))
    device.Count(*drop);
}

Time CmService::RunTimers(Time now) {
  Time deadline = kNever;
  absl::erase_if(resolving_, [&](CmId* id) {
    const std::optional<Time> until = id->CheckResolution(now);
    deadline = std::min(deadline, until.value_or(kNever));
    return !until;
  });
  for (const auto& agent : agents_) {
    agent->manager().OnTimer(now);
    deadline = std::min(deadline, agent->manager().deadline());
  }
  return deadline;
}

}  // namespace verbsd::daemon
