#pragma once

#include <cstdint>
#include <memory>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include "daemon/cm/agent.h"
#include "daemon/cm/id.h"
#include "daemon/cm/port_space.h"
#include "daemon/fault/table.h"

namespace verbsd::daemon {

// The state that all RDMA CM clients share: the ids, the port spaces, and each device's agent.
class CmService {
 public:
  using DeviceFilter = absl::FunctionRef<bool(const Device&)>;

  // `epoch` must differ from that of the previous daemon in the runtime directory.
  CmService(EventLoop& loop, const Devices& devices, Netlink& netlink, FaultTable& faults,
            uint32_t epoch);

  EventLoop& loop() const { return loop_; }
  const Devices& devices() const { return devices_; }
  FaultTable& faults() const { return faults_; }
  PortSpace& ports() { return ports_; }
  // The id that holds each multicast membership, by the membership's number.
  absl::flat_hash_map<uint32_t, CmId*>& members() { return members_; }
  CmAgent& AgentOf(const Device& device) const { return *agents_.at(device.id()); }
  // Workers post an id's number here when its QP has left its connection.
  MessageQueue<uint32_t>& disconnected_ids() { return disconnected_ids_; }

  std::optional<LocalAddress> FindLocal(DeviceFilter usable, const SocketAddress& address) const;
  // Refuses an address that FindLocal did not find, with Linux's errno, and logs the remedy.
  [[noreturn]] void RefuseAddress(const Client& client, const wire::IpAddress& ip) const;
  // Returns the source address of the kernel's route, and refuses if no usable device has it.
  LocalAddress ChooseSource(DeviceFilter usable, const SocketAddress& destination) const;
  bool HasDeviceAt(const SocketAddress& address) const;
  // Unlike HasDeviceAt, this also accepts any loopback address.
  bool IsLocal(const SocketAddress& address) const;

  // Returns a number for an id or a multicast join.
  uint32_t NewNumber();
  // The shim asks for a `number` when it restores an id that an earlier daemon had.
  CmId& CreateId(CmChannel& channel, uint16_t space, ibv_qp_type qp_type, uint32_t number = 0);
  // Returns null if there is none. An id keeps its number when it moves to another channel.
  CmId* FindId(uint32_t number) const;
  void DestroyId(CmId& id) { ids_.erase(id.number()); }

  void OnDeviceAdded(Device& device);
  void OnDeviceRemoval(const Device& device);

 private:
  Device* FindDevice(DeviceFilter usable, DeviceFilter suits) const;

  EventLoop& loop_;
  const Devices& devices_;
  Netlink& netlink_;
  FaultTable& faults_;
  PortSpace ports_;
  absl::flat_hash_map<uint32_t, CmId*> members_;
  absl::flat_hash_map<DeviceId, std::unique_ptr<CmAgent>> agents_;
  MessageQueue<uint32_t> disconnected_ids_;
  absl::flat_hash_map<uint32_t, std::unique_ptr<CmId>> ids_;
  uint32_t last_number_;
};

}  // namespace verbsd::daemon
