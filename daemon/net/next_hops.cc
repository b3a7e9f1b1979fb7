#include "daemon/net/next_hops.h"

#include "datapath/os/posix.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;

// This is a little longer than the kernel's three neighbour probes, a second apart.
constexpr Duration kResolveTime = 3500ms;
constexpr Duration kRefreshTime = 30s;
constexpr size_t kMaxDestinations = 16384;
constexpr uint32_t kEvictionSpread = 1024;

}  // namespace

bool NextHops::Track(const wire::IpAddress& destination) {
  if (entries_.contains(destination)) return true;
  Entry entry;
  if (!Resolve(destination, entry)) {
    Publish(destination, std::nullopt);
    return false;
  }
  // A full table evicts an entry, since refusing would let one client keep all others from new
  // peers. The next frame to the evicted destination has it resolved again.
  if (entries_.size() == kMaxDestinations) {
    const auto evicted = std::next(entries_.begin(), Random() % kEvictionSpread);
    Publish(entries_.extract(evicted).key(), std::nullopt);
  }
  entries_[destination] = entry;
  return true;
}

NextHops::Status NextHops::StatusOf(const wire::IpAddress& destination) const {
  const auto found = entries_.find(destination);
  if (found == entries_.end()) return Status::kFailed;
  return found->second.mac ? Status::kResolved : Status::kPending;
}

// A MAC address that the kernel has expired stays in use until the kernel resolves another.
bool NextHops::Resolve(const wire::IpAddress& destination, Entry& entry) {
  const std::optional<Route> route = netlink_.FindRoute(destination, interface_);
  if (!route) return false;
  const bool moved = std::exchange(entry.next_hop, route->next_hop) != route->next_hop;
  const auto mac = netlink_.FindNeighbour(interface_, entry.next_hop);
  if (!mac) netlink_.Solicit(interface_, entry.next_hop);
  if (mac != entry.mac && (mac || moved)) {
    entry.mac = mac;
    Publish(destination, mac);
  }
  Schedule(entry, entry.mac ? kRefreshTime : kResolveTime);
  return true;
}

void NextHops::Schedule(Entry& entry, Duration after) {
  entry.due = Now() + after;
  timer_.ArmBy(entry.due);
}

// Tells the workers a destination's MAC address, or that it has none.
void NextHops::Publish(const wire::IpAddress& destination,
                       const std::optional<wire::MacAddress>& mac) {
  workers_.ForEach([&](auto& each) { each.SetNeighbour(destination, mac); });
  for (Waiter& waiter : waiters_) waiter.ArmBy(Now());
}

void NextHops::OnRoutesChanged() {
  absl::erase_if(entries_, [&](auto& pair) {
    if (Resolve(pair.first, pair.second)) return false;
    Publish(pair.first, std::nullopt);
    return true;
  });
}

void NextHops::OnNeighbourChanged(const wire::IpAddress& neighbour) {
  for (auto& [destination, entry] : entries_) {
    if (entry.next_hop != neighbour) continue;
    const auto mac = netlink_.FindNeighbour(interface_, neighbour);
    if (!mac || mac == entry.mac) continue;
    entry.mac = mac;
    Publish(destination, mac);
    Schedule(entry, kRefreshTime);
  }
}

void NextHops::OnTimer() {
  const Time now = Now();
  // This covers the remaining entries if netlink throws.
  if (!entries_.empty()) timer_.ArmBy(now + kRefreshTime);
  absl::erase_if(entries_, [&](auto& pair) {
    auto& [destination, entry] = pair;
    if (entry.due > now) {
      timer_.ArmBy(entry.due);
      return false;
    }
    bool used = false;
    workers_.ForEach([&](auto& each) { used |= each.neighbours().TakeUsed(pair.first); });
    if (entry.mac && used) {
      netlink_.Solicit(interface_, entry.next_hop);
      Schedule(entry, kRefreshTime);
      return false;
    }
    Publish(destination, std::nullopt);
    return true;
  });
}

}  // namespace verbsd::daemon
