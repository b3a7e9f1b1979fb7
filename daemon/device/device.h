#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>
#include <vector>

#include "config/settings.h"
#include "daemon/device/link_rate.h"
#include "daemon/diagnosis/investigator.h"
#include "daemon/net/interface.h"
#include "daemon/net/socket_address.h"

namespace verbsd::daemon {

using datapath::DeviceId;
using datapath::Pause;

class XrcDomains;

// An RDMA device with one port, on a network interface. Each transport has a subclass.
class Device {
 public:
  class Observer : public ListHook<Observer> {
   public:
    virtual ~Observer() = default;
    virtual void OnPortEvent(ibv_event_type event) = 0;
  };

  struct Spec {
    DeviceId id;
    uint32_t index;  // RDMA netlink's number for it, which no later device or daemon uses again.
    wire::Guid guid;
    config::DeviceSettings settings;  // Its link is not kAuto.
    std::shared_ptr<Interface> interface;
  };

  // What a transport's devices advertise.
  struct Capabilities {
    ibv_node_type node_type;
    const char* protocol;   // As RDMA netlink has it.
    const char* gid_type;   // As sysfs has it.
    uint64_t device_flags;  // ibv_device_cap_flags, beyond those that every device has.
    uint8_t port_flags;
    // A bit is set for each ibv_wr_opcode that a type of QP accepts, so zero means no such QPs.
    uint32_t rc_opcodes;
    uint32_t uc_opcodes;
    uint32_t ud_opcodes;
    uint32_t xrc_opcodes = 0;

    bool has_atomics() const { return (rc_opcodes & 1 << IBV_WR_ATOMIC_FETCH_AND_ADD) != 0; }
    // Address handles and multicast come with UD.
    bool has_ud() const { return ud_opcodes != 0; }
  };

  static constexpr uint32_t kPortCapabilityFlags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
  // These are values of PortPhysicalState (IBTA 14.2.5.6).
  static constexpr uint8_t kPortDisabled = 3, kLinkUp = 5;

  Device(Device&&) = delete;
  virtual ~Device() = default;

  DeviceId id() const { return spec_.id; }
  uint32_t index() const { return spec_.index; }
  const config::DeviceSettings& settings() const { return spec_.settings; }
  const std::string& name() const { return spec_.settings.name; }
  const wire::Guid& guid() const { return spec_.guid; }
  config::Transport transport() const { return spec_.settings.transport; }
  config::LinkKind link_kind() const { return spec_.settings.link; }
  bool reaches_other_hosts() const { return link_kind() != config::LinkKind::kNone; }
  const Capabilities& capabilities() const { return capabilities_; }
  uint64_t capability_flags() const;
  Interface& interface() const { return *spec_.interface; }
  datapath::Workers& workers() const { return interface().host().workers; }
  datapath::WorkerDevice On(const Pause& pause);

  virtual bool is_up() const = 0;
  uint8_t port_state() const { return is_up() ? IBV_PORT_ACTIVE : IBV_PORT_DOWN; }
  uint8_t physical_state() const { return is_up() ? kLinkUp : kPortDisabled; }
  const LinkRate& rate() const { return rate_; }
  // Call this when the interface has changed.
  void ReadRate() { rate_ = LinkRate::Of(interface().name()); }
  const std::vector<wire::IpAddress>& gids() const { return interface().state().gids; }
  std::optional<uint8_t> GidIndex(const wire::IpAddress& address) const;
  // A link-local address that has a scope belongs to that interface alone.
  bool Has(const SocketAddress& address) const;
  ibv_mtu active_mtu() const;

  virtual std::unique_ptr<datapath::Qp> CreateQp(const Pause& pause, datapath::Context& context,
                                                 const datapath::Qp::Spec& spec) = 0;
  // Returns null if the transport has no XRC.
  virtual XrcDomains* xrc_domains() { return nullptr; }
  // Checks an address vector, and prepares to send along it.
  virtual wire::Flow ResolvePath(const ibv_ah_attr& address) = 0;
  // Starts to resolve the next hop to a destination, and refuses if there is no route.
  void Reach(const AddressPair& ends);
  // TCP finds its own routes and neighbours, so only RoCE ever has to wait.
  virtual NextHops::Status NextHopStatus(const AddressPair& /*ends*/) const {
    return NextHops::Status::kResolved;
  }

  void AddObserver(Observer& observer) { observers_.push_back(observer); }
  // Sends the observers an event for each way that the port has changed since the last call.
  void AnnounceChanges();

  // These are for what the control thread counts.
  void Count(DeviceCounter counter) { own_counters_.device.Add(counter); }
  void Count(PortCounter counter) { own_counters_.port.Add(counter); }
  // Returns the sum over all threads. It pauses a worker only if the link has new overruns.
  datapath::Counters ReadCounters();
  // Returns whether a port counter means anything on this transport.
  virtual bool Reports(const CounterInfo& counter) const = 0;

  datapath::IncidentDesk& incidents() { return incidents_; }
  Investigator& investigator() { return investigator_; }
  // Files what the counters have shown since the last call, and logs the summaries that are due.
  void ReviewIncidents();

 protected:
  Device(Spec spec, const Capabilities& capabilities);

  bool IsLocal(const wire::IpAddress& address) const;

 private:
  const Spec spec_;
  const Capabilities capabilities_;
  LinkRate rate_ = LinkRate::Of(interface().name());
  List<Observer> observers_;
  bool announced_up_;
  std::vector<wire::IpAddress> announced_gids_;
  datapath::Counters own_counters_;
  std::vector<datapath::Counters> worker_counters_;
  datapath::Counters reviewed_counters_;
  datapath::IncidentDesk incidents_;
  Investigator investigator_{interface(), incidents_};
};

// These are in the order that they were added.
using Devices = std::vector<std::unique_ptr<Device>>;

}  // namespace verbsd::daemon
