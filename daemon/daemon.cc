#include "daemon/daemon.h"

#include <sys/signalfd.h>
#include <systemd/sd-daemon.h>

#include <absl/strings/str_join.h>

#include "config/options.h"
#include "daemon/cm/channel.h"
#include "daemon/nldev/session.h"
#include "daemon/observe/watchdog.h"
#include "daemon/uverbs/session.h"
#include "datapath/os/log.h"
#include "datapath/os/scheduling.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::daemon {
namespace {

// A private daemon with no clients waits this long for another `verbsctl run`.
constexpr Duration kIdleTimeout = std::chrono::seconds(5);
// A daemon that is stopping stays this long to finish closing its connections.
constexpr Duration kDisconnectTime = std::chrono::milliseconds(200);

// Busy workers take the last CPUs, since the kernel tends to put its own work on the first.
std::vector<datapath::Worker::Options> WorkerOptions(const config::Settings& settings) {
  const std::vector<int> cpus = datapath::AllowedCpus();
  const bool busy = settings.poll_context == config::PollContext::kBusy;
  if (busy && cpus.size() < settings.workers) {
    throw std::runtime_error("--poll busy needs a CPU for each worker");
  }
  std::vector<datapath::Worker::Options> options(settings.workers);
  for (size_t i = 0; i < options.size(); ++i) {
    options[i].idle = {.may_sleep = !busy,
                       .may_spin = settings.poll_context != config::PollContext::kInterrupt};
    if (busy) options[i].cpu = cpus[cpus.size() - 1 - i];
  }
  return options;
}

UniqueFd OpenLeaseFile(const std::filesystem::path& path) {
  return UniqueFd(CheckCall(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600),
                            "opening " + path.string()));
}

}  // namespace

Daemon::Daemon(config::Settings settings, SettingsReader read_again,
               const std::filesystem::path& runtime_dir, int signals)
    : settings_(std::move(settings)),
      read_again_(std::move(read_again)),
      dpdk_(DpdkOptions(settings_)),
      workers_(dpdk_.pool(), WorkerOptions(settings_)),
      devices_({loop_, dpdk_, workers_, netlink_, owned_ports_, settings_.roce.max_mtu}, settings_,
               runtime_dir,
               {.on_added = [this](Device& device) { cm_.OnDeviceAdded(device); },
                .on_removal =
                    [this](Device& device) {
                      cm_.OnDeviceRemoval(device);
                      if (server_) server_->CloseSessionsOf(device.id());
                    },
                .is_open = [this](const Device& device) { return server_->IsOpen(device.id()); }}),
      signal_watch_(loop_, signals, EPOLLIN, [this, signals] { OnSignal(signals); }) {
  if (settings_.is_private) lease_file_ = OpenLeaseFile(runtime_dir / abi::kLeaseName);
  devices_.AddConfigured();
  if (!settings_.metrics.listen.empty()) {
    metrics_.emplace(loop_, settings_.metrics.listen, [this] { return MakeOverview(); });
  }
  server_.emplace(loop_, runtime_dir, settings_, quotas_, std::bind_front(&Daemon::Open, this));
  Log(Severity::kInfo, "ready in ", runtime_dir.string());
}

Daemon::~Daemon() {
  server_.reset();
  for (datapath::Worker& worker : workers_) worker.Stop();
}

void Daemon::Run() {
  for (datapath::Worker& worker : workers_) worker.Start();
  const Watchdog watchdog(loop_, workers_);
  datapath::PreemptApplications(-10);
  sd_notify(0, "READY=1");
  while (!stopping_) {
    loop_.RunOnce();
    if (settings_.is_private) StopIfUnused();
  }
  sd_notify(0, "STOPPING=1");
  FinishDisconnecting();
}

// Closing a client's session sends its peers a DREQ or a FIN. The workers keep running briefly, to
// resolve the next hop if necessary and to receive the replies.
void Daemon::FinishDisconnecting() {
  bool waiting = server_->CountObjects()["cm_ids"] != 0;
  server_.reset();
  const EventLoop::Timeout end(loop_, Now() + kDisconnectTime, [&] { waiting = false; });
  while (waiting) loop_.RunOnce();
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
    const std::vector<std::string> unapplied = config::Reload(settings_, read_again_());
    ApplyLogLevel();
    quotas_.set_limits(ResolveLimits(settings_, MeasureCapacity()));
    last_reload_succeeded_ = true;
    Log(Severity::kInfo, "reloaded the log level and the limits");
    if (!unapplied.empty()) {
      Log(Severity::kWarning, "only a restart changes ", absl::StrJoin(unapplied, ", "));
    }
  } catch (const std::exception& failure) {
    last_reload_succeeded_ = false;
    Log(Severity::kError, failure.what(), "; the running settings stay");
  }
  sd_notify(0, "READY=1");
}

void Daemon::Refresh() {
  refresh_.ArmBy(Now() + settings_.metrics.lifespan);
  FlushLog();
  devices_.RefreshSysfs();
  ReviewTrouble();
  // An operator may change the daemon's cgroup or resource limits while it runs.
  quotas_.set_limits(ResolveLimits(settings_, MeasureCapacity()));
}

void Daemon::ReviewTrouble() {
  const Time now = Now();
  for (const auto& device : devices_.all()) {
    device->ReviewIncidents();
    recency_.Sample(now, "sysfs_errors of " + device->name(),
                    device->ReadCounters().device[DeviceCounter::kSysfsErrors]);
  }
  recency_.Sample(now, "shortages", server_ ? server_->shortages() : 0);
  recency_.Sample(now, "log_lines_lost", LostLogLines());
  for (size_t i = 0; i < config::kResources.size(); ++i) {
    recency_.Sample(now, config::kResources[i].name, quotas_.refusals()[i]);
  }
}

// As in Linux, a link lasts until it is deleted, since the next command of a script expects it.
bool Daemon::IsUsed() const {
  if (server_->has_clients() || !leases_.empty() || devices_.has_links()) return true;
  struct flock lock {
    .l_type = F_WRLCK
  };
  return fcntl(lease_file_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

// A daemon that lacks some of the usual devices stops at once, since the next run may expect them.
void Daemon::StopIfUnused() {
  if (IsUsed()) return idle_timer_.reset();
  // The timer does not stop the daemon itself, since the same iteration may accept a client.
  if (!idle_timer_) idle_timer_.emplace(loop_, Now() + kIdleTimeout, [] {});
  const bool unusual =
      was_leased_ && (!settings_.private_names.empty() || devices_.has_deletions());
  if (unusual || !idle_timer_->is_linked()) stopping_ = true;
}

std::unique_ptr<Session> Daemon::Open(Exchange& exchange, Client client) {
  client.run = runs_.Find(exchange.request.run, client);
  switch (exchange.request.call) {
    case abi::Call::kOpenDevice:
      return OpenDevice(exchange, client);
    case abi::Call::kOpenCm:
      return std::make_unique<CmChannel>(cm_, client, exchange);
    case abi::Call::kOpenNetlink:
      return std::make_unique<nldev::NetlinkSession>(
          loop_, devices_, [this, client] { return server_->ListFor(client); }, client, exchange);
    case abi::Call::kLease:
      AddLease(exchange.TakeDescriptor(), exchange.request.argument);
      exchange.reply.token = client.run ? exchange.request.run : 0;
      return nullptr;
    case abi::Call::kReport:
      return Report(exchange, client);
    case abi::Call::kProbePeer:
      return ProbePeer(exchange, client);
    case abi::Call::kStartRun:
      return runs_.Start(client, exchange);
    case abi::Call::kAddFault:
      if (exchange.request.run != 0 && !client.run) Refuse(ENOENT, "there is no such run");
      exchange.reply.token = faults_.Add(client, {exchange.body.begin(), exchange.body.end()},
                                         exchange.request.argument);
      return nullptr;
    case abi::Call::kClearFaults:
      faults_.Clear(client, exchange.request.argument);
      return nullptr;
    default:
      Refuse(EINVAL, "a connection must open a device or an event channel first");
  }
}

std::unique_ptr<Session> Daemon::OpenDevice(Exchange& exchange, const Client& client) {
  Device* device = devices_.Find(exchange.request.argument);
  if (device == nullptr) Refuse(ENODEV, "there is no such device");
  datapath::Worker& least_busy =
      *std::ranges::min_element(workers_, {}, &datapath::Worker::context_count);
  return std::make_unique<VerbsSession>(loop_, *device, least_busy, settings_, faults_, client,
                                        exchange);
}

std::unique_ptr<Session> Daemon::Report(Exchange& exchange, const Client& client) {
  switch (static_cast<abi::Topic>(exchange.request.argument)) {
    case abi::Topic::kOverview:
      ReviewTrouble();
      return SendReport(WriteReport(MakeOverview(), client), client, exchange);
    case abi::Topic::kResources:
      return SendReport(WriteReport(server_->ListFor(client)), client, exchange);
    case abi::Topic::kCapture:
      return StartCapture(workers_, client, exchange);
    case abi::Topic::kFaults:
      return SendReport(faults_.Report(client), client, exchange);
  }
  Refuse(EINVAL, "there is no such report");
}

// The probe goes the way that rdma_resolve_addr would choose. A RoCE device can try both
// transports.
std::unique_ptr<Session> Daemon::ProbePeer(Exchange& exchange, const Client& client) {
  const auto peer = SocketAddress::From(exchange.Read<sockaddr_in6>());
  if (!peer || peer->ip.is_unspecified() || peer->ip.is_multicast()) {
    Refuse(EINVAL, "a probe needs the address of one host");
  }
  if (cm_.IsLocal(*peer)) Refuse(EINVAL, peer->ip.ToString(), " is this host's own address");
  const LocalAddress source = cm_.ChooseSource([](const Device&) { return true; }, *peer);
  Device* chosen = source.device;
  for (const auto& device : devices_.all()) {
    if (&device->interface() == &chosen->interface() && device->investigator().roce() != nullptr) {
      chosen = device.get();
    }
  }
  if (!chosen->reaches_other_hosts())
    Refuse(ENETUNREACH, chosen->name(), " reaches only this host");
  return StartProbe(*chosen, source.gid, *peer, client);
}

Overview Daemon::MakeOverview() {
  return {.settings = settings_,
          .awaited = devices_.awaited(),
          .devices = devices_.all(),
          .workers = workers_,
          .quotas = quotas_,
          .counts = server_ ? server_->CountObjects() : ObjectCounts{},
          .bad_requests = server_ ? server_->bad_requests() : 0,
          .shortages = server_ ? server_->shortages() : 0,
          .recency = recency_,
          .started = started_,
          .last_reload_succeeded = last_reload_succeeded_};
}

void Daemon::AddLease(UniqueFd holder, uint64_t log_level) {
  if (!settings_.is_private) return;
  if (log_level != 0) {
    if (std::ranges::count(config::kLogLevels, log_level) == 0) Refuse(EINVAL, "no such log level");
    default_log_level_ = config::Settings().log_level;  // This run may have set the daemon's flag.
  }
  const int level = log_level != 0 ? static_cast<int>(log_level) : default_log_level_;
  was_leased_ = true;
  const int fd = holder.get();
  const auto end = [this, fd] { EndLease(fd); };
  leases_[fd].reset(new Lease{std::move(holder), {loop_, fd, EPOLLIN, end}, level});
  ApplyLogLevel();
}

void Daemon::EndLease(int fd) {
  leases_.erase(fd);
  ApplyLogLevel();
}

// The most verbose lease decides. The last one's level stays, for the processes that outlive it.
void Daemon::ApplyLogLevel() {
  int wanted = 0;
  for (const auto& [fd, lease] : leases_) wanted = std::max(wanted, lease->log_level);
  if (wanted != 0) settings_.log_level = wanted;
  SetLogThreshold(settings_.log_level);
}

}  // namespace verbsd::daemon
