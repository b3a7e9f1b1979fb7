#include "daemon/daemon.h"

#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <csignal>

#include <absl/strings/str_join.h>

#include "config/options.h"
#include "daemon/cm/channel.h"
#include "daemon/control/topics.h"
#include "daemon/observe/report.h"
#include "daemon/observe/tap_session.h"
#include "daemon/observe/watchdog.h"
#include "daemon/uverbs/session.h"
#include "datapath/os/log.h"
#include "datapath/os/scheduling.h"

namespace verbsd::daemon {
namespace {

using datapath::Worker;

// How long a private daemon waits for another run.
constexpr Duration kLinger = std::chrono::seconds(5);

// How long a daemon that is stopping stays to finish closing its connections.
constexpr Duration kGoodbye = std::chrono::milliseconds(200);

const NetdevInfo* Find(const std::vector<NetdevInfo>& interfaces, const std::string& name) {
  const auto found = std::ranges::find(interfaces, name, &NetdevInfo::name);
  return found == interfaces.end() ? nullptr : &*found;
}

// The MAC address as an EUI-64, or the next that is free. librdmacm finds devices by GUID and lists
// them in that order, and libfabric takes the first. So iWARP follows RoCE, and loopback comes
// last.
Guid NewGuid(const NetdevInfo& interface, const Devices& others) {
  constexpr wire::MacAddress kLast{0xfc, 0xff, 0xf0};
  const wire::IpAddress address =
      wire::LinkLocalAddress(interface.loopback ? kLast : interface.mac);
  Bytes identifier = Bytes(address.bytes).last(sizeof(Guid));
  for (uint64_t number = Take<wire::Be64>(identifier);; number += 1 << 24) {
    const auto guid = std::bit_cast<Guid>(wire::Be64(number));
    if (std::ranges::none_of(others, [&](auto& other) { return other->guid() == guid; }))
      return guid;
  }
}

}  // namespace

Daemon::Daemon(config::Settings settings, SettingsReader read_again,
               const std::filesystem::path& runtime_dir, int signals)
    : settings_(std::move(settings)),
      read_again_(std::move(read_again)),
      dpdk_(DpdkOptions(settings_)),
      sysfs_(runtime_dir / "sys", settings_.metrics.lifespan),
      signal_watch_(loop_, signals, EPOLLIN, [this, signals] { OnSignal(signals); }),
      netlink_watch_(loop_, netlink_.changes_fd(), EPOLLIN, [this] { OnNetlink(); }),
      worker_watch_(loop_, worker_calls_.get(), EPOLLIN | EPOLLET, [this] { OnWorkerCall(); }) {
  CreateWorkers();
  const std::vector<NetdevInfo> interfaces = netlink_.Netdevs();
  if (settings_.is_private) AddPrivateDevices(interfaces);
  for (const config::DeviceSettings& device : settings_.devices) {
    if (const NetdevInfo* interface = Find(interfaces, device.netdev)) {
      AddDevice(*interface, device);
      continue;
    }
    if (std::ranges::count(awaited_, device.netdev, &config::DeviceSettings::netdev) == 0) {
      Log(Severity::kWarning, "there is no interface '", device.netdev,
          "' (`ip link` lists them): it will be served when it appears");
    }
    awaited_.push_back(device);
  }
  if (!settings_.metrics.listen.empty()) {
    metrics_.emplace(loop_, settings_.metrics.listen, [this] { return Look(); });
    Log(Severity::kInfo, "metrics at http://", settings_.metrics.listen, "/metrics");
  }
  server_.emplace(loop_, runtime_dir, settings_, quotas_,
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

void Daemon::AddDevice(const NetdevInfo& interface, const config::DeviceSettings& settings) {
  if (std::ranges::count(devices_, settings.name, &Device::name) != 0) {
    throw std::runtime_error("two devices are named " + settings.name);
  }
  Device& device = *devices_.emplace_back(std::make_unique<Device>(
      Device::Host{dpdk_, workers_, netlink_, settings_.roce, settings_.iwarp, owned_ports_},
      static_cast<uint16_t>(devices_.size()), NewGuid(interface, devices_), settings, interface));
  sysfs_.Add(device);
  Log(Severity::kInfo, "serving ", device.name(), ", MTU ", device.state().active_mtu,
      device.link_kind() == config::LinkKind::kNone
          ? ", for this host only"
          : absl::StrCat(", link ", config::NameOf(device.link_kind())));
}

// One that cannot be served is tried again when an interface next changes.
void Daemon::AddLateDevices(const std::vector<NetdevInfo>& interfaces) {
  std::erase_if(awaited_, [&](const config::DeviceSettings& device) {
    const NetdevInfo* interface = Find(interfaces, device.netdev);
    const size_t before = devices_.size();
    try {
      if (interface != nullptr) AddDevice(*interface, device);
    } catch (const std::exception& failure) {
      Log(Severity::kError, device.netdev, ": ", failure.what());
    }
    return devices_.size() != before;
  });
}

void Daemon::AddPrivateDevices(const std::vector<NetdevInfo>& interfaces) {
  for (const NetdevInfo& interface : interfaces) {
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
  const Watchdog watchdog(loop_, workers_);
  datapath::PreemptApplications(-10);
  sd_notify(0, "READY=1");
  while (!stopping_) {
    // A full disk or a failed allocation costs the event in hand, not every client its device.
    try {
      if (const Time deadline = RunTimers(); !stopping_) loop_.RunOne(deadline);
    } catch (const std::exception& failure) {
      Log(Severity::kError, failure.what());
    }
  }
  sd_notify(0, "STOPPING=1");
  SayGoodbye();
}

// Closing a client's session sends its peers a DREQ or a FIN. The workers stay a moment for the
// next hop's address, if that has to be found, and for the answers.
void Daemon::SayGoodbye() {
  const bool connected = server_->TakeCensus()["cm_ids"] != 0;
  server_.reset();
  if (!connected) return;
  for (const Time end = Now() + kGoodbye; Now() < end;) {
    loop_.RunOne(std::min(end, cm_.RunTimers(Now())));
  }
}

void Daemon::OnSignal(int signals) {
  signalfd_siginfo signal{};
  if (read(signals, &signal, sizeof signal) != sizeof signal) return;
  if (signal.ssi_signo != SIGHUP) stopping_ = true;
  if (!stopping_) Reload();
}

void Daemon::Reload() {
  sd_notify(0, "RELOADING=1");
  try {
    const std::vector<std::string> left = config::Reload(settings_, read_again_());
    SetLogThreshold(static_cast<Severity>(settings_.log_level));
    last_reload_succeeded_ = true;
    Log(Severity::kInfo, "reloaded the log level and the limits");
    if (!left.empty())
      Log(Severity::kWarning, "only a restart changes ", absl::StrJoin(left, ", "));
  } catch (const std::exception& mistake) {
    last_reload_succeeded_ = false;
    Log(Severity::kError, mistake.what(), "; the running settings stay");
  }
  sd_notify(0, "READY=1");
}

// Returns when they next need to run.
Time Daemon::RunTimers() {
  const Time now = Now();
  Time deadline = Refresh(now);
  for (const auto& device : devices_) {
    device->next_hops().OnTimer(now);
    deadline = std::min(deadline, device->next_hops().deadline());
  }
  deadline = std::min(deadline, cm_.RunTimers(now));
  return settings_.is_private ? std::min(deadline, LeaveIfUnused(now)) : deadline;
}

Time Daemon::Refresh(Time now) {
  if (now < next_refresh_) return next_refresh_;
  next_refresh_ = now + settings_.metrics.lifespan;
  FlushLog();
  for (const auto& device : devices_) sysfs_.UpdateCounters(*device);
  return next_refresh_;
}

// One with names of its own goes at once, since the next run may expect the usual ones.
Time Daemon::LeaveIfUnused(Time now) {
  if (server_->has_clients() || !leases_.empty()) {
    last_used_ = kNever;
    return kNever;
  }
  last_used_ = std::min(last_used_, now);
  const bool renamed = was_leased_ && !settings_.private_names.empty();
  if (renamed || now >= last_used_ + kLinger) stopping_ = true;
  return last_used_ + kLinger;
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
  const std::vector<NetdevInfo> interfaces = netlink_.Netdevs();
  for (const auto& device : devices_) {
    try {
      if (device->Follow(Find(interfaces, device->netdev()))) sysfs_.Update(*device);
    } catch (const std::exception& failure) {
      Log(Severity::kError, device->name(), ": ", failure.what());
    }
    device->Announce();
  }
  const size_t known = devices_.size();
  AddLateDevices(interfaces);
  if (settings_.is_private) AddPrivateDevices(interfaces);
  if (devices_.size() != known) cm_.OnDevicesAdded();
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
    case abi::Call::kReport:
      return Report(exchange, peer);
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
                          settings_.poll_context, settings_.adaptive_moderation},
      exchange);
}

std::unique_ptr<Session> Daemon::Report(Exchange& exchange, const Peer& peer) {
  switch (static_cast<Topic>(exchange.request.argument)) {
    case Topic::kOverview:
      exchange.given.push_back(WriteReport(Look(), peer));
      return nullptr;
    case Topic::kResources:
      exchange.given.push_back(WriteReport(server_->ListFor(peer)));
      return nullptr;
    case Topic::kTap:
      return std::make_unique<TapSession>(workers_, peer, exchange);
  }
  Refuse(EINVAL, "there is no such report");
}

Overview Daemon::Look() const {
  return {.settings = settings_,
          .awaited = awaited_,
          .devices = devices_,
          .workers = workers_,
          .quotas = quotas_,
          .census = server_ ? server_->TakeCensus() : Census{},
          .bad_requests = server_ ? server_->bad_requests() : 0,
          .started = started_,
          .last_reload_succeeded = last_reload_succeeded_};
}

void Daemon::AddLease(UniqueFd holder) {
  if (!settings_.is_private) return;
  was_leased_ = true;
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
