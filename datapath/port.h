#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "datapath/dpdk.h"
#include "datapath/link/link.h"
#include "datapath/neighbour_cache.h"
#include "protocol/counters.h"
#include "protocol/roce/port.h"
#include "protocol/roce/time_wait.h"
#include "verbs_shim/abi/rings.h"

namespace verbsd::datapath {

class Qp;
class Worker;

// What the control thread knows about a port.
struct PortState {
  bool up = false;
  uint32_t active_mtu = 0;
  wire::MacAddress mac{};
  std::vector<wire::IpAddress> gids;  // Unspecified where an entry is free.

  // Empty if the source GID is missing, or is not of the destination's IP version.
  std::optional<wire::Flow> FlowTo(const abi::AddressVector& to) const;

  bool operator==(const PortState&) const = default;
};

// One worker's side of a device's port: frames packets for the link and checks those from it.
// A packet for an address of this daemon skips the link, and so needs no ICRC.
class Port final : public roce::Port {
 public:
  // The packets in flight to one host, from all workers. Half the smallest receive ring of a link:
  // the rest is for the host's own requests and for ACKs.
  static constexpr uint32_t kPathWindow = 384;

  Port(Worker& worker, uint16_t index) : worker_(worker), index_(index) {}
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() override;

  uint16_t index() const { return index_; }
  PortCounters& counters() { return counters_; }
  DeviceCounters& device_counters() { return device_counters_; }
  roce::TimeWait& time_wait() { return time_wait_; }
  NeighbourCache& neighbours() { return neighbours_; }
  LinkQueue* link() const { return link_; }
  std::optional<wire::Flow> FlowTo(const abi::AddressVector& to) const { return state_.FlowTo(to); }
  bool Owns(const wire::IpAddress& address) const { return addresses_.contains(address); }

  // The groups that any worker's QPs have joined, and this worker's members.
  absl::flat_hash_map<wire::IpAddress, std::vector<Qp*>>& groups() { return groups_; }

  void SetState(PortState state);
  // Null for a port that reaches only this host.
  void SetLink(LinkQueue* link);
  void SetNeighbour(const wire::IpAddress& destination, const std::optional<wire::MacAddress>& mac);

  // Hands a burst from the link to the worker. False if there was none.
  bool Poll();
  void Flush();

  std::shared_ptr<roce::PathWindow> WindowTo(const wire::IpAddress& host) override;
  uint32_t active_mtu() const override { return state_.active_mtu; }

 private:
  MutableBytes Reserve(const wire::Flow& flow, size_t size) override;
  void Commit(const wire::Flow& flow, uint32_t destination_qp) override;
  void SendOnLink(const wire::IpAddress& destination, rte_mbuf* packet);
  void Enqueue(rte_mbuf* frame, const wire::MacAddress& next_hop);
  void Discard(rte_mbuf* packet, PortCounter reason);
  Drop Check(rte_mbuf* frame, wire::Datagram& datagram, wire::Packet& packet) const;

  Worker& worker_;
  uint16_t index_;
  PortState state_;
  absl::flat_hash_set<wire::IpAddress> addresses_;
  LinkQueue* link_ = nullptr;
  NeighbourCache neighbours_;
  roce::TimeWait time_wait_;
  absl::flat_hash_map<wire::IpAddress, std::vector<Qp*>> groups_;
  absl::flat_hash_map<wire::IpAddress, std::weak_ptr<roce::PathWindow>> windows_;
  PortCounters counters_;
  DeviceCounters device_counters_;

  rte_mbuf* building_ = nullptr;
  Burst outgoing_;
  std::array<uint8_t, wire::kMaxMtu + wire::kMaxOverhead> nowhere_{};  // When no buffer is free.
};

}  // namespace verbsd::datapath
