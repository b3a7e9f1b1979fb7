#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>

#include "daemon/cm/handshake.h"
#include "daemon/cm/id.h"
#include "daemon/cm/listener_directory.h"
#include "daemon/device/iwarp_device.h"

namespace verbsd::daemon {

// A listening id's TCP ports, and the connections that it has not yet reported to the application.
class IwarpListener {
 public:
  explicit IwarpListener(CmId& owner);

  // An id on a wildcard address also listens on devices that are added later, as in Linux.
  void AddDevice(Device& device);
  void RemoveDevice(const Device& device);
  // Gives up its TCP port if the program's own `socket` wants that, and returns whether it did.
  bool YieldPort(const Binding& socket);
  // Undoes YieldPort, since the socket has not got the port after all.
  void RetakePort(const Binding& socket);
  // Starts to read the MPA Request. Returns false if the id does not listen on that address.
  // A stream of our own TCP cannot outlive its device, which is then given as `owner`.
  bool OnConnection(IncomingStream incoming, const Device* owner = nullptr);
  bool has_tcp_port() const { return kernel_listener_.has_value(); }
  // Posts as many CONNECT_REQUESTs as the backlog has room for.
  void PostRequests();

 private:
  struct Pending {
    LocalAddress local;
    SocketAddress peer;
    Charge half_open, descriptor;
    std::unique_ptr<Handshake> handshake;
  };
  using PendingList = std::list<Pending>;

  bool ListensOnIwarp(const Device& device) const;
  bool ListensOnRoce() const;
  bool CompetesWith(const Binding& socket) const;
  void OpenPorts(const IwarpDevice& device);
  void OnHandshakeDone(PendingList::iterator pending);

  CmId& id_;
  Charge descriptor_;
  // This holds the port for all devices, and accepts all that our own TCP does not.
  std::optional<KernelTcpListener> kernel_listener_;
  std::map<DeviceId, std::list<OwnTcp::Listener>> own_listeners_;
  std::shared_ptr<ListenerDirectory> directory_;
  PendingList awaiting_request_;
  PendingList requested_;
};

}  // namespace verbsd::daemon
