#pragma once

#include <algorithm>
#include <list>
#include <vector>

#include <absl/container/flat_hash_set.h>

#include "datapath/incident/incident_desk.h"
#include "datapath/link/ethernet_queue.h"
#include "datapath/net/neighbour_cache.h"
#include "datapath/os/event_loop.h"
#include "protocol/wire/udp_ip.h"
#include "verbs_shim/abi/rings.h"

namespace verbsd::datapath {

// What the control thread knows about a network interface. Each worker has a copy.
struct InterfaceState {
  bool up = false;  // The interface is up, and its link, if it has one, works.
  uint32_t mtu = 0;
  uint32_t active_mtu = 0;  // The largest RDMA MTU that fits, in bytes.
  wire::MacAddress mac{};
  std::vector<wire::IpAddress> gids;            // A free entry is the unspecified address.
  absl::flat_hash_set<wire::IpAddress> groups;  // The multicast groups that any client has joined.
  // The addresses of other interfaces in the same IPv4 subnet. See daemon::Sibling.
  std::vector<wire::IpAddress> siblings;

  // Returns nothing if the source GID is free, or is not of the destination's IP version.
  std::optional<wire::Flow> FlowTo(const abi::AddressVector& to) const;
  bool operator==(const InterfaceState&) const = default;
};

class InterfaceSet;

// One worker's side of a network interface, which devices of either transport share. It finds next
// hops for the link, and offers what arrives to RoCE, then TCP, then the kernel.
class WorkerInterface final : public ListHook<WorkerInterface>, private LinkQueue::Client {
 public:
  // A device's protocol on this interface. It detaches itself when it is destroyed.
  class Protocol : public ListHook<Protocol> {
   public:
    virtual ~Protocol() = default;
    // Both return false if the packets are for someone else. The bytes last until they return.
    virtual bool OnRun(const PacketRun& /*run*/) { return false; }
    // This takes a datagram that is not RoCE, for the reason `drop`.
    virtual bool OnOtherDatagram(Bytes ip, PortCounter drop, bool l4_checksum_verified) = 0;
    virtual void EndBurst() {}
    virtual PortCounters& counters() = 0;
  };

  WorkerInterface(InterfaceSet& set, NeighbourCache::Requests& neighbour_requests);

  const InterfaceState& state() const { return state_; }
  void SetState(const InterfaceState& state);
  bool Owns(const wire::IpAddress& address) const {
    return std::ranges::find(addresses_, address) != addresses_.end();
  }
  // An interface with no link reaches only this host.
  LinkQueue* link() const { return link_; }
  EthernetQueue* ethernet() const { return link_ != nullptr ? link_->ethernet() : nullptr; }
  void SetLink(LinkQueue* link);
  List<Protocol>& protocols() { return protocols_; }
  // The link's own drops go in the counters of the first protocol.
  PortCounters& counters() override;
  NeighbourCache& neighbours() { return neighbours_; }
  void SetNeighbour(const AddressPair& ends, const std::optional<wire::MacAddress>& mac);

  // Takes a buffer that starts at the IP header, and queues it for the next hop.
  void Send(const wire::IpAddress& destination, rte_mbuf* datagram);

 private:
  friend class InterfaceSet;

  bool OnRun(const PacketRun& run) override;
  bool OnOtherFrame(Bytes frame, PortCounter drop, bool l4_checksum_verified) override;
  bool Address(const AddressPair& ends, wire::EthernetHeader& header) override;
  void AwaitNextHop(const AddressPair& ends, rte_mbuf* frame) override;
  Time now() const override;
  rte_mempool* pool() const override;
  void Discard(rte_mbuf* packet, PortCounter reason);

  InterfaceSet& set_;
  InterfaceState state_;
  std::vector<wire::IpAddress> addresses_;  // The GIDs that are in use.
  LinkQueue* link_ = nullptr;
  std::list<EventLoop::Watch> link_watches_;
  bool link_signalled_ = false;
  List<Protocol> protocols_;
  NeighbourCache neighbours_;
  PortCounters unreported_counters_;  // These stand in while no protocol is attached.
};

// Names a device for as long as it exists. Ids may have gaps, so nothing is indexed by one.
using DeviceId = uint16_t;

// What one thread has counted for one device. The control thread reads it with no pause.
struct alignas(64) Counters {
  PortCounters port;
  DeviceCounters device;
};

// What the datapath's objects on one worker know of their device.
struct WorkerDevice {
  DeviceId id;
  WorkerInterface& interface;
  Counters& counters;
  IncidentDesk& incidents;
};

// All of one worker's interfaces, as its poll loop sees them.
class InterfaceSet {
 public:
  // `buffers` is this worker's share of the pool.
  InterfaceSet(EventLoop& loop, rte_mempool* pool, size_t buffers)
      : loop_(loop), pool_(pool), buffers_(buffers) {}

  // Takes a burst from each link, and returns whether any had work. Polling an empty socket costs a
  // system call, so unless `poll_all` is set, a link that was last found empty is skipped until its
  // descriptor signals.
  bool Receive(bool poll_all);
  // Has each link send the packets of the burst. See LinkQueue::Flush.
  void Flush(bool more);
  // Retries what the links could not send, and returns false if any frames are still waiting.
  bool TryFinishTransmit();
  // Returns when the worker must wake even if no descriptor signals.
  Time PrepareToSleep();

 private:
  friend class WorkerInterface;

  EventLoop& loop_;
  rte_mempool* pool_;
  size_t buffers_;
  List<WorkerInterface> interfaces_;
};

}  // namespace verbsd::datapath
