#pragma once

#include <optional>

#include <absl/container/flat_hash_map.h>

#include "daemon/net/netlink.h"
#include "datapath/worker/pause.h"

namespace verbsd::daemon {

// Tracks the kernel's route and neighbour entry for each destination that a device sends to. The
// kernel does not see that traffic, so this also makes it reconfirm those neighbours.
class NextHops {
 public:
  enum class Status : uint8_t { kResolved, kPending, kFailed };

  // Its timer fires at once whenever any destination's status may have changed.
  struct Waiter : EventLoop::Timeout, ListHook<Waiter> {
    using Timeout::Timeout;
  };

  NextHops(EventLoop& loop, Netlink& netlink,
           datapath::PerWorker<datapath::WorkerInterface>& workers)
      : netlink_(netlink), workers_(workers), timer_(loop, kNever, [this] { OnTimer(); }) {}

  void AddWaiter(Waiter& waiter) { waiters_.push_back(waiter); }
  void SetInterface(int index) { interface_ = index; }

  // Starts to track a destination. Returns false if there is no route to it.
  bool Track(const wire::IpAddress& destination);
  Status StatusOf(const wire::IpAddress& destination) const;

  void OnRoutesChanged();
  void OnNeighbourChanged(const wire::IpAddress& neighbour);

 private:
  struct Entry {
    wire::IpAddress next_hop;
    std::optional<wire::MacAddress> mac;
    Time due{};
  };

  bool Resolve(const wire::IpAddress& destination, Entry& entry);
  void Schedule(Entry& entry, Duration after);
  void Publish(const wire::IpAddress& destination, const std::optional<wire::MacAddress>& mac);
  void OnTimer();

  Netlink& netlink_;
  datapath::PerWorker<datapath::WorkerInterface>& workers_;
  int interface_ = 0;
  absl::flat_hash_map<wire::IpAddress, Entry> entries_;
  List<Waiter> waiters_;
  EventLoop::Timeout timer_;
};

}  // namespace verbsd::daemon
