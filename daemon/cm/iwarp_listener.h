#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>

#include "daemon/cm/addressing.h"
#include "daemon/cm/handshake.h"
#include "daemon/control/quotas.h"
#include "daemon/device/iwarp_device.h"

namespace verbsd::daemon {

class CmId;

// A listening id's TCP ports, and the connections that the application has yet to hear of.
class IwarpListener {
 public:
  explicit IwarpListener(CmId& owner);

  // An id on a wildcard address also hears the devices that are added later, as in Linux.
  void Serve(Device& device);
  void Forget(const Device& device);
  // Reads the MPA request from a new stream. Returns false if the id does not listen on its
  // address.
  bool Take(IncomingStream incoming);
  // Tells the application of as many requests as it has room for.
  void Offer();

 private:
  struct Pending {
    LocalAddress local;
    SocketAddress peer;
    Charge half_open;
    std::unique_ptr<Handshake> handshake;
  };
  using PendingList = std::list<Pending>;

  bool ListensOnIwarp(const Device& device) const;
  void OpenPorts(const IwarpDevice& device);
  void OnHandshakeDone(PendingList::iterator pending);

  CmId& id_;
  // This holds the port for all devices, and accepts all that our own TCP does not.
  std::optional<KernelTcpListener> kernel_listener_;
  std::map<DeviceId, std::list<OwnTcp::Listener>> own_listeners_;
  PendingList awaiting_request_;
  PendingList requested_;
};

}  // namespace verbsd::daemon
