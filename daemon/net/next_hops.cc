#include "daemon/net/next_hops.h"

#include <algorithm>

#include "daemon/control/random.h"
#include "datapath/os/posix.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;

// A little more than the kernel's three probes, a second apart.
constexpr Duration kResolveTime = 3500ms;
constexpr Duration kRefreshTime = 30s;
constexpr size_t kMaxDestinations = 16384;
constexpr uint32_t kEvictionSpread = 1024;

}  // namespace

bool NextHops::Want(const wire::IpAddress& destination) {
  if (entries_.contains(destination)) return true;
  Entry entry;
  if (!Resolve(destination, entry)) {
    hooks_.publish(destination, std::nullopt);
    return false;
  }
  // Refusing would let one client keep all others from new peers. The next frame asks again.
  if (entries_.size() == kMaxDestinations) {
    const auto evicted = std::next(entries_.begin(), Random() % kEvictionSpread);
    hooks_.publish(entries_.extract(evicted).key(), std::nullopt);
  }
  entries_[destination] = entry;
  return true;
}

NextHops::Status NextHops::StatusOf(const wire::IpAddress& destination) const {
  const auto found = entries_.find(destination);
  if (found == entries_.end()) return Status::kFailed;
  return found->second.mac ? Status::kResolved : Status::kPending;
}

// An address that the kernel has dropped stays in use until it gives us another.
bool NextHops::Resolve(const wire::IpAddress& destination, Entry& entry) {
  const std::optional<Route> route = netlink_.FindRoute(destination, interface_);
  if (!route) return false;
  const bool moved = std::exchange(entry.next_hop, route->next_hop) != route->next_hop;
  const auto mac = netlink_.FindNeighbour(interface_, entry.next_hop);
  if (!mac) netlink_.Solicit(interface_, entry.next_hop);
  if (mac != entry.mac && (mac || moved)) {
    entry.mac = mac;
    hooks_.publish(destination, mac);
  }
  Schedule(entry, entry.mac ? kRefreshTime : kResolveTime);
  return true;
}

void NextHops::Schedule(Entry& entry, Duration after) {
  entry.due = Now() + after;
  deadline_ = std::min(deadline_, entry.due);
}

void NextHops::OnRoutesChanged() {
  absl::erase_if(entries_, [&](auto& pair) {
    if (Resolve(pair.first, pair.second)) return false;
    hooks_.publish(pair.first, std::nullopt);
    return true;
  });
}

void NextHops::OnNeighbourChanged(const wire::IpAddress& neighbour) {
  for (auto& [destination, entry] : entries_) {
    if (entry.next_hop != neighbour) continue;
    const auto mac = netlink_.FindNeighbour(interface_, neighbour);
    if (!mac || mac == entry.mac) continue;
    entry.mac = mac;
    hooks_.publish(destination, mac);
    Schedule(entry, kRefreshTime);
  }
}

void NextHops::OnTimer(Time now) {
  if (now < deadline_) return;
  deadline_ = kNever;
  absl::erase_if(entries_, [&](auto& pair) {
    auto& [destination, entry] = pair;
    if (entry.due > now) {
      deadline_ = std::min(deadline_, entry.due);
      return false;
    }
    if (entry.mac && hooks_.take_used(destination)) {
      netlink_.Solicit(interface_, entry.next_hop);
      Schedule(entry, kRefreshTime);
      return false;
    }
    hooks_.publish(destination, std::nullopt);
    return true;
  });
}

}  // namespace verbsd::daemon
