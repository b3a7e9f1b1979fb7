#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "datapath/eal/dpdk.h"
#include "datapath/link/link.h"
#include "datapath/net/neighbour_cache.h"
#include "protocol/counters.h"
#include "protocol/roce/bulk/pool.h"
#include "protocol/roce/port.h"
#include "protocol/roce/time_wait.h"
#include "verbs_shim/abi/rings.h"

namespace verbsd::datapath {

class Qp;
class Worker;

// What the control thread knows about a port.
struct PortState {
  bool up = false;
  bool ecn = false;
  bool bulk_leg = false;
  uint32_t active_mtu = 0;
  uint32_t interface_mtu = 0;
  wire::MacAddress mac{};
  std::vector<wire::IpAddress> gids;           // Unspecified where an entry is free.
  std::vector<wire::IpAddress> tcp_addresses;  // Where an iWARP device's ports have them instead.

  // Empty if the source GID is missing, or is not of the destination's IP version.
  std::optional<wire::Flow> FlowTo(const abi::AddressVector& to) const;

  bool operator==(const PortState&) const = default;
};

// One worker's side of a device's port: frames packets for the link and checks those from it.
// A packet for an address of this daemon skips the link, and so needs no ICRC.
class Port final : public roce::Port, private LinkQueue::Client {
 public:
  // On a port that DPDK owns, our TCP gets each segment before the kernel's does.
  class Tcp {
   public:
    virtual ~Tcp() = default;
    // Returns false to leave it to the kernel. The datagram starts at an IP header that is sound,
    // and lasts until this returns. `summed` says that the NIC has checked the TCP checksum.
    virtual bool OnSegment(const wire::Datagram& datagram, bool summed) = 0;
    // One that another worker has posted as RTE_PTYPE_L4_TCP.
    virtual void OnForwarded(rte_mbuf* datagram) = 0;
    // Called at the end of each burst.
    virtual void Transmit() = 0;
  };

  Port(Worker& worker, uint16_t index) : worker_(worker), index_(index) {}
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() override;

  uint16_t index() const { return index_; }
  PortCounters& counters() override { return counters_; }
  DeviceCounters& device_counters() { return device_counters_; }
  roce::TimeWait& time_wait() { return time_wait_; }
  NeighbourCache& neighbours() { return neighbours_; }
  const PortState& state() const { return state_; }
  LinkQueue* link() const { return link_; }
  std::optional<wire::Flow> FlowTo(const abi::AddressVector& to) const { return state_.FlowTo(to); }
  bool Owns(const wire::IpAddress& address) const {
    return std::ranges::find(addresses_, address) != addresses_.end();
  }

  // The groups that any worker's QPs have joined, and this worker's members.
  absl::flat_hash_map<wire::IpAddress, std::vector<Qp*>>& groups() { return groups_; }

  void SetState(PortState state);
  // Null for a port that reaches only this host.
  void SetLink(LinkQueue* link);
  void SetNeighbour(const wire::IpAddress& destination, const std::optional<wire::MacAddress>& mac);

  void Flush();

  void SetTcp(Tcp* tcp) { tcp_ = tcp; }
  Tcp* tcp() const { return tcp_; }
  // Takes a buffer that starts at the IP header, and sends it to the next hop for `destination`,
  // which is another host. A TCP checksum left zero is filled in, by the NIC if it can.
  void SendTcp(const wire::IpAddress& destination, rte_mbuf* datagram);

  std::shared_ptr<roce::PathWindow> WindowTo(const wire::IpAddress& host) override;
  roce::bulk::Pool* BulkPoolFor(const wire::IpAddress& host) override;
  bool uses_ecn() const override { return state_.ecn; }
  uint32_t active_mtu() const override { return state_.active_mtu; }

 private:
  MutableBytes Reserve(const wire::Flow& flow, size_t size) override;
  void Commit(const wire::Flow& flow, uint32_t destination_qp) override;
  void SendOnLink(const wire::IpAddress& destination, rte_mbuf* packet);
  void SendToNextHop(const wire::IpAddress& destination, rte_mbuf* datagram);
  void AddToBurst(rte_mbuf* frame, const wire::MacAddress& next_hop);
  void SendBurst();
  void Discard(rte_mbuf* packet, PortCounter reason);

  void OnFrame(Bytes frame, bool summed) override;
  Time now() const override;
  Drop Check(const wire::Datagram& datagram, wire::Packet& packet) const;
  void Dispatch(const wire::Datagram& datagram, const wire::Packet& packet);
  void PassOn(Bytes frame, bool summed);

  Worker& worker_;
  uint16_t index_;
  PortState state_;
  std::vector<wire::IpAddress> addresses_;
  LinkQueue* link_ = nullptr;
  Tcp* tcp_ = nullptr;
  NeighbourCache neighbours_;
  roce::TimeWait time_wait_;
  roce::bulk::Pool bulk_pool_;
  absl::flat_hash_map<wire::IpAddress, std::vector<Qp*>> groups_;
  absl::flat_hash_map<wire::IpAddress, std::weak_ptr<roce::PathWindow>> windows_;
  PortCounters counters_;
  DeviceCounters device_counters_;

  rte_mbuf* building_ = nullptr;
  Burst outgoing_;
  std::array<uint8_t, wire::kMaxMtu + wire::kMaxOverhead> nowhere_{};  // When no buffer is free.
};

}  // namespace verbsd::datapath
