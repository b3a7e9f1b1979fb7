#include "daemon/daemon.h"

#include <sys/epoll.h>

#include <algorithm>

#include "daemon/cm/channel.h"
#include "daemon/report.h"
#include "daemon/uverbs/session.h"
#include "datapath/log.h"
#include "datapath/scheduling.h"

namespace verbsd::daemon {
namespace {

using datapath::Worker;

// How long a private daemon waits for another run.
constexpr Duration kLinger = std::chrono::seconds(5);

const Interface* Find(const std::vector<Interface>& interfaces, const std::string& name) {
  const auto found = std::ranges::find(interfaces, name, &Interface::name);
  return found == interfaces.end() ? nullptr : &*found;
}

// The MAC address as an EUI-64. librdmacm finds devices by GUID, and interfaces can share an
// address.
Guid NewGuid(const wire::MacAddress& mac, const Devices& others) {
  Guid guid;
  std::ranges::copy(Bytes(wire::LinkLocalAddress(mac).bytes).last(guid.size()), guid.begin());
  if (std::ranges::any_of(others, [&](const auto& other) { return other->guid() == guid; })) {
    guid[3] = static_cast<uint8_t>(others.size() >> 8);
    guid[4] = static_cast<uint8_t>(others.size());
  }
  return guid;
}

}  // namespace

Daemon::Daemon(config::Settings settings, const std::filesystem::path& runtime_dir, int stop_fd)
    : settings_(std::move(settings)),
      dpdk_(DpdkOptions(settings_)),
      sysfs_(runtime_dir / "sys"),
      stop_watch_(loop_, stop_fd, EPOLLIN, [this] { stopping_ = true; }),
      netlink_watch_(loop_, netlink_.changes_fd(), EPOLLIN, [this] { OnNetlink(); }),
      worker_watch_(loop_, worker_calls_.get(), EPOLLIN | EPOLLET, [this] { OnWorkerCall(); }) {
  CreateWorkers();
  const std::vector<Interface> interfaces = netlink_.Interfaces();
  if (settings_.is_private) AddPrivateDevices(interfaces);
  for (const config::DeviceSettings& device : settings_.devices) {
    if (const Interface* interface = Find(interfaces, device.netdev)) {
      AddDevice(*interface, device);
      continue;
    }
    if (std::ranges::count(awaited_, device.netdev, &config::DeviceSettings::netdev) == 0) {
      Log(Severity::kWarning, "there is no interface '", device.netdev,
          "' (`ip link` lists them): it will be served when it appears");
    }
    awaited_.push_back(device);
  }
  server_.emplace(loop_, runtime_dir,
                  [this](Exchange& exchange, const Peer& peer) { return Open(exchange, peer); });
  Log(Severity::kInfo, "ready in ", runtime_dir.string());
}

Daemon::~Daemon() {
  server_.reset();
  for (const auto& worker : workers_) worker->Stop();
}

// Busy workers take the last CPUs: the first is where the kernel tends to put its own work.
void Daemon::CreateWorkers() {
  static_assert(int(config::PollContext::kAdaptive) == int(datapath::PollContext::kAdaptive));
  std::vector<int> cpus = datapath::AllowedCpus();
  const bool busy = settings_.poll_context == config::PollContext::kBusy;
  if (busy && cpus.size() < settings_.workers) {
    throw std::runtime_error("--poll busy needs a CPU for each worker");
  }
  for (unsigned i = 0; i < settings_.workers; ++i) {
    Worker::Options options{
        .poll_context = static_cast<datapath::PollContext>(settings_.poll_context),
        .control_fd = worker_calls_.get()};
    if (busy) options.cpu = cpus[cpus.size() - 1 - i];
    workers_.push_back(std::make_unique<Worker>(dpdk_, workers_, settings_.workers, options));
  }
}

void Daemon::AddDevice(const Interface& interface, const config::DeviceSettings& settings) {
  const Device& device = *devices_.emplace_back(std::make_unique<Device>(
      Device::Host{dpdk_, workers_, netlink_, settings_.iwarp, owned_ports_},
      static_cast<uint16_t>(devices_.size()), NewGuid(interface.mac, devices_), settings,
      interface));
  sysfs_.Add(device);
  Log(Severity::kInfo, "serving ", device.name(), ", MTU ", device.state().active_mtu,
      device.link_kind() == config::LinkKind::kNone
          ? ", for this host only"
          : absl::StrCat(", link ", config::NameOf(device.link_kind())));
}

// One that cannot be served is tried again when an interface next changes.
void Daemon::AddLateDevices(const std::vector<Interface>& interfaces) {
  std::erase_if(awaited_, [&](const config::DeviceSettings& device) {
    const Interface* interface = Find(interfaces, device.netdev);
    const size_t before = devices_.size();
    try {
      if (interface != nullptr) AddDevice(*interface, device);
    } catch (const std::exception& failure) {
      Log(Severity::kError, device.netdev, ": ", failure.what());
    }
    return devices_.size() != before;
  });
}

void Daemon::AddPrivateDevices(const std::vector<Interface>& interfaces) {
  for (const Interface& interface : interfaces) {
    const bool served = std::ranges::any_of(
        devices_, [&](const auto& device) { return device->netdev() == interface.name; });
    if (served || (!interface.loopback && interface.addresses.empty())) continue;
    for (const auto transport : {config::Transport::kRoce, config::Transport::kIwarp}) {
      config::DeviceSettings device{interface.name, config::LinkKind::kNone, transport};
      const auto other_name = settings_.private_names.find(device.name);
      if (other_name != settings_.private_names.end()) device.name = other_name->second;
      AddDevice(interface, device);
    }
  }
}

void Daemon::Run() {
  for (const auto& worker : workers_) worker->Start();
  datapath::PreemptApplications(-10);
  while (!stopping_) {
    // A full disk or a failed allocation costs the event in hand, not every client its device.
    try {
      if (const Time deadline = RunTimers(); !stopping_) loop_.RunOne(deadline);
    } catch (const std::exception& failure) {
      Log(Severity::kError, failure.what());
    }
  }
}

// Returns when they next need to run.
Time Daemon::RunTimers() {
  const Time now = Now();
  Time deadline = kNever;
  for (const auto& device : devices_) {
    device->next_hops().OnTimer(now);
    deadline = std::min(deadline, device->next_hops().deadline());
  }
  deadline = std::min(deadline, cm_.RunTimers(now));
  if (!settings_.is_private) return deadline;

  if (server_->has_clients() || !leases_.empty()) {
    last_used_ = kNever;
    return deadline;
  }
  last_used_ = std::min(last_used_, now);
  if (now >= last_used_ + kLinger) stopping_ = true;
  return std::min(deadline, last_used_ + kLinger);
}

void Daemon::OnNetlink() {
  const Netlink::Changes changes = netlink_.TakeChanges();
  if (changes.interfaces) FollowInterfaces();
  for (const auto& device : devices_) {
    if (changes.routes) device->next_hops().OnRoutesChanged();
    for (const auto& [interface, neighbour] : changes.neighbours) {
      if (interface == device->interface_index()) device->next_hops().OnNeighbourChanged(neighbour);
    }
  }
}

void Daemon::FollowInterfaces() {
  const std::vector<Interface> interfaces = netlink_.Interfaces();
  for (const auto& device : devices_) {
    try {
      if (device->Follow(Find(interfaces, device->netdev()))) sysfs_.Update(*device);
    } catch (const std::exception& failure) {
      Log(Severity::kError, device->name(), ": ", failure.what());
    }
    device->Announce();
  }
  AddLateDevices(interfaces);
  if (settings_.is_private) AddPrivateDevices(interfaces);
}

void Daemon::OnWorkerCall() {
  for (const auto& worker : workers_) {
    std::vector<std::vector<wire::IpAddress>> questions;
    std::vector<datapath::ReceivedMad> mads;
    {
      const Worker::Pause pause(*worker);
      mads = worker->TakeMads();
      for (const auto& device : devices_) {
        questions.push_back(worker->port(device->number()).neighbours().TakeQuestions());
      }
    }
    for (const auto& device : devices_) {
      for (const wire::IpAddress& destination : questions[device->number()]) {
        device->next_hops().Want(destination);
      }
    }
    for (const datapath::ReceivedMad& mad : mads) cm_.Receive(mad);
  }
}

std::unique_ptr<Session> Daemon::Open(Exchange& exchange, const Peer& peer) {
  switch (exchange.request.call) {
    case abi::Call::kOpenDevice:
      return OpenDevice(exchange, peer);
    case abi::Call::kOpenCm:
      return std::make_unique<CmChannel>(cm_, peer, exchange);
    case abi::Call::kLease:
      AddLease(exchange.TakeDescriptor());
      return nullptr;
    case abi::Call::kReport: {
      Census census;
      server_->AddTo(census);
      exchange.given.push_back(WriteReport(devices_, census, server_->bad_requests()));
      return nullptr;
    }
    default:
      Refuse(EINVAL, "a connection must open a device or an event channel first");
  }
}

std::unique_ptr<Session> Daemon::OpenDevice(Exchange& exchange, const Peer& peer) {
  if (exchange.request.argument >= devices_.size()) Refuse(ENODEV, "there is no such device");
  Worker& least_busy = **std::ranges::min_element(
      workers_, {}, [](const auto& worker) { return worker->context_count(); });
  return std::make_unique<VerbsSession>(
      VerbsSession::Setup{loop_, *devices_[exchange.request.argument], least_busy, peer,
                          settings_.adaptive_moderation},
      exchange);
}

void Daemon::AddLease(UniqueFd holder) {
  if (!settings_.is_private) return;
  const int fd = holder.get();
  Lease& lease = leases_[fd];
  try {
    lease.ended.emplace(loop_, fd, EPOLLIN, [this, fd] { leases_.erase(fd); });
  } catch (const std::system_error&) {
    leases_.erase(fd);
    throw;
  }
  lease.holder = std::move(holder);
}

}  // namespace verbsd::daemon
