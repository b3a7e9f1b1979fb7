#include "daemon/net/owned_ports.h"

#include "datapath/eal/host_checks.h"
#include "datapath/os/log.h"
#include "datapath/worker/pause.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 100ms;
// While DPDK's interrupt thread is held, each message of a memif handshake takes a tick or two.
constexpr Duration kHandshakeTick = 20ms;
// A memif client connects only when it is started, and does not report a refusal. It must wait this
// long to restart, since one that gives up too early leaves the driver's server in a bad state.
constexpr Duration kHandshakeTime = 10s;

}  // namespace

datapath::Dpdk::Options DpdkOptions(const config::Settings& settings) {
  datapath::Dpdk::Options options{settings.workers, settings.packet_buffers};
  for (const config::DeviceSettings& device : settings.devices) {
    if (device.link != config::LinkKind::kDpdk) continue;
    if (std::ranges::count(options.ports, device.dpdk_port) == 0) {
      options.ports.push_back(device.dpdk_port);
    }
  }
  return options;
}

OwnedPorts::OwnedPorts(EventLoop& loop, const datapath::Dpdk& dpdk, datapath::Workers& workers,
                       const config::Settings& settings)
    : loop_(loop), workers_(workers) {
  for (const config::DeviceSettings& device : settings.devices) {
    if (device.link != config::LinkKind::kDpdk) continue;
    const auto known =
        std::ranges::find(entries_, datapath::NameOfPort(device.dpdk_port),
                          [](auto& each) { return datapath::NameOfPort(each.port); });
    if (known == entries_.end()) {
      Entry& entry = entries_.emplace_back();
      entry.netdev = device.netdev;
      entry.port = device.dpdk_port;
      entry.link =
          std::make_unique<datapath::DpdkLink>(dpdk, entry.port, entry.netdev, settings.workers);
      if (entry.link->port().is_ready()) entry.restart_at = Now() + kHandshakeTime;
    } else if (known->netdev != device.netdev || known->port != device.dpdk_port) {
      throw std::runtime_error(
          absl::StrCat("the devices on ", known->netdev, " and ", device.name,
                       " must share both a DPDK port and an interface, or neither"));
    }
  }
  if (std::ranges::any_of(entries_, &Entry::is_memif)) gate_.emplace();
  if (!entries_.empty()) OnTick();
}

// Stopping a memif frees its rings, as the interrupt thread does if the peer stops at that moment.
// Other drivers may need that thread to stop.
OwnedPorts::~OwnedPorts() {
  if (gate_) gate_->Close();
  entries_.remove_if(std::mem_fn(&Entry::is_memif));
}

datapath::Link& OwnedPorts::LinkOf(const std::string& netdev) const {
  const auto found = std::ranges::find(entries_, netdev, &Entry::netdev);
  if (found == entries_.end()) throw std::runtime_error(netdev + " is not a port that DPDK owns");
  return *found->link;
}

// If a TAP has been deleted and cannot be recreated, each tick tries again.
void OwnedPorts::ReadTap(Entry& entry) {
  try {
    entry.link->ReadTap();
    entry.tap_lost = false;
  } catch (const std::system_error& failure) {
    if (!std::exchange(entry.tap_lost, true)) Log(Severity::kError, failure.what());
    entry.tap_watch.reset();
  }
}

void OwnedPorts::OnTick() {
  tick_.ArmBy(Now() + (gate_ && PollMemifs() ? kHandshakeTick : kTick));
  for (Entry& entry : entries_) {
    entry.link->MirrorCarrier();
    if (entry.tap_watch) continue;
    ReadTap(entry);
    if (entry.tap_lost) continue;
    entry.tap_watch.emplace(loop_, entry.link->tap_fd(), EPOLLIN,
                            [this, &entry] { ReadTap(entry); });
  }
}

// Holds DPDK's interrupt thread while any memif has a peer (see InterruptGate), and suspends those
// that have none. Returns whether one of those must do its handshake while the thread is held.
bool OwnedPorts::PollMemifs() {
  const datapath::PauseAll pause(workers_);
  gate_->Close();
  std::vector<Entry*> disconnected;
  bool any_connected = false;
  for (Entry& entry : entries_) {
    if (!entry.is_memif()) continue;
    const bool connected = entry.link->port().HasCarrier();
    entry.link->port().SetSuspended(!connected);
    any_connected |= connected;
    if (connected) {
      entry.restart_at = {};
    } else {
      disconnected.push_back(&entry);
    }
  }
  for (Entry* entry : disconnected) {
    if (datapath::IsMemifServer(entry->port) || Now() < entry->restart_at) continue;
    entry->restart_at = Now() + (entry->link->port().TryRestart() ? kHandshakeTime : kTick);
  }
  if (!any_connected) gate_->Open();
  return any_connected && !disconnected.empty();
}

}  // namespace verbsd::daemon
