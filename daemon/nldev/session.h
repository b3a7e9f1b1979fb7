#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "daemon/control/session.h"
#include "daemon/device/device_table.h"
#include "daemon/nldev/message.h"

namespace verbsd::daemon::nldev {

// One NETLINK_RDMA socket, through which iproute2 and libibverbs list and manage the devices.
// Requests come over the control connection, and the program reads the answers from a socket.
class NetlinkSession final : public Session {
 public:
  // Returns the objects that the client may see.
  using Lister = std::function<Listing()>;

  // Serves abi::Call::kOpenNetlink.
  NetlinkSession(EventLoop& loop, DeviceTable& devices, Lister list, Client client,
                 Exchange& exchange);

  void Handle(Exchange& exchange) override;
  void CountObjects(ObjectCounts& /*counts*/) const override {}

 private:
  void Dispatch(const Request& request);
  Device& DeviceOf(const Request& request) const;
  // Visits the device that the request names, or in a dump that names none each visible device.
  void ForEachDevice(const Request& request, absl::FunctionRef<void(Device&)> visit) const;
  static Message AnswerTo(const Request& request);
  static Message AnswerAbout(const Request& request, const Device& device);
  void Queue(const Message& message);
  void QueueVerdict(const Request& request, int error, const std::string& reason);
  void Flush();

  // device_commands.cc
  void GetDevice(const Request& request);
  void GetPort(const Request& request);
  void GetCharacterDevice(const Request& request);
  void GetSystem(const Request& request);
  void GetStatistics(const Request& request);
  void NewLink(const Request& request);
  void DeleteLink(const Request& request);

  // resource_commands.cc
  void GetResourceSummary(const Request& request);
  // Refuses a command that lists no kind of resource.
  void GetResources(const Request& request);

  EventLoop& loop_;
  DeviceTable& devices_;
  const Lister list_;
  const Client client_;
  const std::string visible_devices_;
  Charge descriptors_ = client_.ChargeFor(Resource::kDescriptors, 2);  // With the connection.
  Charge memory_ = client_.ChargeFor(Resource::kObjectMemory, 0);
  UniqueFd socket_;
  std::deque<std::vector<uint8_t>> unsent_;  // Datagrams for which the socket has had no room.
  std::optional<EventLoop::Watch> writable_;
};

}  // namespace verbsd::daemon::nldev
