#pragma once

#include <functional>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "daemon/net/netlink.h"
#include "protocol/time.h"

namespace verbsd::daemon {

// Follows the kernel's route and neighbour for each destination that a device sends to. The kernel
// does not see that traffic, so this also keeps those neighbours fresh.
class NextHops {
 public:
  enum class Status : uint8_t { kResolved, kPending, kFailed };

  struct Hooks {
    // Tells the workers a destination's MAC address, or that it has none.
    std::function<void(const wire::IpAddress&, const std::optional<wire::MacAddress>&)> publish;
    // Whether anything was sent there since the last call.
    std::function<bool(const wire::IpAddress&)> take_used;
  };

  NextHops(Netlink& netlink, Hooks hooks) : netlink_(netlink), hooks_(std::move(hooks)) {}

  void SetInterface(int index) { interface_ = index; }

  // Starts to follow a destination. False if there is no route to it.
  bool Want(const wire::IpAddress& destination);
  Status StatusOf(const wire::IpAddress& destination) const;

  void OnRoutesChanged();
  void OnNeighbourChanged(const wire::IpAddress& neighbour);
  Time deadline() const { return deadline_; }
  void OnTimer(Time now);

 private:
  struct Entry {
    wire::IpAddress next_hop;
    std::optional<wire::MacAddress> mac;
    Time due{};
  };

  bool Resolve(const wire::IpAddress& destination, Entry& entry);
  void Schedule(Entry& entry, Duration after);

  Netlink& netlink_;
  Hooks hooks_;
  int interface_ = 0;
  absl::flat_hash_map<wire::IpAddress, Entry> entries_;
  Time deadline_ = kNever;
};

}  // namespace verbsd::daemon
