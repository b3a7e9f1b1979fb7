#include "daemon/daemon.h"

#include <sys/signalfd.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <csignal>

#include <absl/strings/str_join.h>

#include "config/options.h"
#include "daemon/cm/channel.h"
#include "daemon/control/topics.h"
#include "daemon/observe/capture_session.h"
#include "daemon/observe/report.h"
#include "daemon/observe/watchdog.h"
#include "daemon/uverbs/session.h"
#include "datapath/os/log.h"
#include "datapath/os/scheduling.h"

namespace verbsd::daemon {
namespace {

// A private daemon waits this long for another run.
constexpr Duration kLinger = std::chrono::seconds(5);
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

}  // namespace

Daemon::Daemon(config::Settings settings, SettingsReader read_again,
               const std::filesystem::path& runtime_dir, int signals)
    : settings_(std::move(settings)),
      read_again_(std::move(read_again)),
      dpdk_(DpdkOptions(settings_)),
      workers_(dpdk_.pool(), WorkerOptions(settings_)),
      devices_({loop_, dpdk_, workers_, netlink_, owned_ports_}, settings_, runtime_dir / "sys",
               {.on_added = [this](Device& device) { cm_.OnDeviceAdded(device); },
                .on_removal =
                    [this](Device& device) {
                      cm_.OnDeviceRemoval(device);
                      if (server_) server_->CloseSessionsOf(device.id());
                    }}),
      signal_watch_(loop_, signals, EPOLLIN, [this, signals] { OnSignal(signals); }) {
  devices_.AddConfigured();
  if (!settings_.metrics.listen.empty()) {
    metrics_.emplace(loop_, settings_.metrics.listen, [this] { return TakeOverview(); });
    Log(Severity::kInfo, "metrics at http://", settings_.metrics.listen, "/metrics");
  }
  server_.emplace(loop_, runtime_dir, settings_, quotas_,
                  [this](Exchange& exchange, const Peer& peer) { return Open(exchange, peer); });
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
    RunOnce();
    if (settings_.is_private) StopIfUnused();
  }
  sd_notify(0, "STOPPING=1");
  FinishDisconnecting();
}

// A full disk or a failed allocation costs only the event in hand, and no client its device.
void Daemon::RunOnce() {
  try {
    loop_.RunOnce();
  } catch (const std::exception& failure) {
    Log(Severity::kError, failure.what());
  }
}

// Closing a client's session sends its peers a DREQ or a FIN. The workers stay a moment for the
// next hop's address, if that has to be found, and for the answers.
void Daemon::FinishDisconnecting() {
  bool waiting = server_->TakeCensus()["cm_ids"] != 0;
  server_.reset();
  const EventLoop::Timeout end(loop_, Now() + kDisconnectTime, [&] { waiting = false; });
  while (waiting) RunOnce();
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
    SetLogThreshold(settings_.log_level);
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

void Daemon::Refresh() {
  refresh_.ArmBy(Now() + settings_.metrics.lifespan);
  FlushLog();
  devices_.UpdateSysfsCounters();
}

// A daemon with renamed devices stops at once, since the next run may expect the usual names.
void Daemon::StopIfUnused() {
  if (server_->has_clients() || !leases_.empty()) return linger_.reset();
  // The timer only ends the wait, since a client may be accepted in the turn in which it fires.
  if (!linger_) linger_.emplace(loop_, Now() + kLinger, [] {});
  const bool renamed = was_leased_ && !settings_.private_names.empty();
  if (renamed || !linger_->is_linked()) stopping_ = true;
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
  Device* device = devices_.Find(exchange.request.argument);
  if (device == nullptr) Refuse(ENODEV, "there is no such device");
  datapath::Worker& least_busy =
      *std::ranges::min_element(workers_, {}, &datapath::Worker::context_count);
  return std::make_unique<VerbsSession>(
      VerbsSession::Setup{loop_, *device, least_busy, peer, settings_.poll_context,
                          settings_.adaptive_moderation},
      exchange);
}

std::unique_ptr<Session> Daemon::Report(Exchange& exchange, const Peer& peer) {
  switch (static_cast<Topic>(exchange.request.argument)) {
    case Topic::kOverview:
      exchange.given.push_back(WriteReport(TakeOverview(), peer));
      return nullptr;
    case Topic::kResources:
      exchange.given.push_back(WriteReport(server_->ListFor(peer)));
      return nullptr;
    case Topic::kCapture:
      return std::make_unique<CaptureSession>(workers_, peer, exchange);
  }
  Refuse(EINVAL, "there is no such report");
}

Overview Daemon::TakeOverview() {
  return {.settings = settings_,
          .awaited = devices_.awaited(),
          .devices = devices_.all(),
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
