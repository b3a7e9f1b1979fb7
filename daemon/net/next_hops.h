#pragma once

#include <optional>

#include <absl/container/flat_hash_map.h>

#include "daemon/net/netlink.h"
#include "datapath/worker/pause.h"

namespace verbsd::daemon {

using datapath::AddressPair;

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
      : netlink_(netlink),
        workers_(workers),
        timer_(loop, kNever, [this] { OnTimer(); }),
        retry_(loop, kNever, [this] { SolicitUnresolved(); }) {}

  void AddWaiter(Waiter& waiter) { waiters_.push_back(waiter); }
  void SetInterface(int index) { interface_ = index; }

  // Starts to track a destination, or renews the interest in it. Returns false if it has no route.
  bool Track(const AddressPair& ends);
  Status StatusOf(const AddressPair& ends) const;

  void OnRoutesChanged();
  void OnNeighbourChanged(const wire::IpAddress& address);

 private:
  struct Entry {
    wire::IpAddress next_hop;
    Neighbour neighbour;
    Time due{};
  };

  bool Resolve(const AddressPair& ends, Entry& entry);
  void Solicit(const AddressPair& ends, Entry& entry);
  void SolicitUnresolved();
  void Update(const AddressPair& ends, Entry& entry, const Neighbour& neighbour);
  void Schedule(Entry& entry);
  void Publish(const AddressPair& ends, const std::optional<wire::MacAddress>& mac);
  void OnTimer();

  Netlink& netlink_;
  datapath::PerWorker<datapath::WorkerInterface>& workers_;
  int interface_ = 0;
  absl::flat_hash_map<AddressPair, Entry> entries_;
  List<Waiter> waiters_;
  EventLoop::Timeout timer_;
  EventLoop::Timeout retry_;
};

}  // namespace verbsd::daemon
