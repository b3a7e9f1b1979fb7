#include "daemon/net/next_hops.h"

#include "datapath/os/posix.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;

// This is a little longer than the kernel's three neighbour probes, a second apart.
constexpr Duration kResolveTime = 3500ms;
constexpr Duration kRefreshTime = 30s;
// `ip neigh flush` repeats until the table is empty, and fails if an entry is made again at once.
constexpr Duration kRetryDelay = 500ms;
constexpr size_t kMaxDestinations = 16384;
constexpr uint32_t kEvictionSpread = 1024;

}  // namespace

bool NextHops::Track(const AddressPair& ends) {
  auto found = entries_.find(ends);
  if (found == entries_.end()) {
    Entry entry;
    if (!Resolve(ends, entry)) {
      Publish(ends, std::nullopt);
      return false;
    }
    // A full table evicts an entry, since refusing would let one client keep all others from new
    // peers. The next frame to the evicted destination has it resolved again.
    if (entries_.size() == kMaxDestinations) {
      const auto evicted = std::next(entries_.begin(), Random() % kEvictionSpread);
      Publish(entries_.extract(evicted).key(), std::nullopt);
    }
    found = entries_.emplace(ends, entry).first;
  }
  Entry& entry = found->second;
  // A stale address is used at once, and is confirmed or replaced as the kernel's own would be.
  if (entry.neighbour.awaits_use) Solicit(ends, entry);
  if (!entry.neighbour.mac) Schedule(entry);
  return true;
}

NextHops::Status NextHops::StatusOf(const AddressPair& ends) const {
  const auto found = entries_.find(ends);
  if (found == entries_.end()) return Status::kFailed;
  return found->second.neighbour.mac ? Status::kResolved : Status::kPending;
}

bool NextHops::Resolve(const AddressPair& ends, Entry& entry) {
  const std::optional<Route> route = netlink_.FindRoute(ends.destination, interface_, ends.source);
  if (!route) return false;
  entry.next_hop = route->next_hop;
  Update(ends, entry, netlink_.FindNeighbour(interface_, entry.next_hop));
  return true;
}

// With ARP off, the kernel makes the entry at once, and does not announce it.
void NextHops::Solicit(const AddressPair& ends, Entry& entry) {
  Netlink::Solicit(interface_, ends.source, entry.next_hop);
  Update(ends, entry, netlink_.FindNeighbour(interface_, entry.next_hop));
}

void NextHops::SolicitUnresolved() {
  for (auto& [ends, entry] : entries_) {
    if (!entry.neighbour.mac && entry.neighbour.awaits_use) Solicit(ends, entry);
  }
}

// An address that the kernel has given up is withdrawn, since the neighbour may have a new one.
void NextHops::Update(const AddressPair& ends, Entry& entry, const Neighbour& neighbour) {
  if (!neighbour.mac && neighbour.awaits_use) retry_.ArmBy(Now() + kRetryDelay);
  if (std::exchange(entry.neighbour, neighbour).mac == neighbour.mac) return;
  Publish(ends, neighbour.mac);
  Schedule(entry);
}

void NextHops::Schedule(Entry& entry) {
  entry.due = Now() + (entry.neighbour.mac ? kRefreshTime : kResolveTime);
  timer_.ArmBy(entry.due);
}

// Tells the workers a destination's MAC address, or that it has none.
void NextHops::Publish(const AddressPair& ends, const std::optional<wire::MacAddress>& mac) {
  workers_.ForEach([&](auto& each) { each.SetNeighbour(ends, mac); });
  for (Waiter& waiter : waiters_) waiter.ArmBy(Now());
}

void NextHops::OnRoutesChanged() {
  absl::erase_if(entries_, [&](auto& pair) {
    if (Resolve(pair.first, pair.second)) return false;
    Publish(pair.first, std::nullopt);
    return true;
  });
}

void NextHops::OnNeighbourChanged(const wire::IpAddress& address) {
  std::optional<Neighbour> neighbour;
  for (auto& [ends, entry] : entries_) {
    if (entry.next_hop != address) continue;
    if (!neighbour) neighbour = netlink_.FindNeighbour(interface_, address);
    Update(ends, entry, *neighbour);
  }
}

void NextHops::OnTimer() {
  const Time now = Now();
  // This covers the remaining entries if netlink throws.
  if (!entries_.empty()) timer_.ArmBy(now + kRefreshTime);
  absl::erase_if(entries_, [&](auto& pair) {
    auto& [ends, entry] = pair;
    if (entry.due > now) {
      timer_.ArmBy(entry.due);
      return false;
    }
    bool used = false;
    workers_.ForEach([&](auto& each) { used |= each.neighbours().TakeUsed(pair.first); });
    if (entry.neighbour.mac && used) {
      Netlink::Solicit(interface_, ends.source, entry.next_hop);
      Schedule(entry);
      return false;
    }
    Publish(ends, std::nullopt);
    return true;
  });
}

}  // namespace verbsd::daemon
