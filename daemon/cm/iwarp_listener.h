#pragma once

#include <list>
#include <memory>
#include <vector>

#include "daemon/cm/addressing.h"
#include "daemon/cm/handshake.h"
#include "daemon/cm/stream_source.h"
#include "daemon/control/quotas.h"

namespace verbsd::daemon {

class CmId;

// A listening id's TCP ports, and the connections that the application has yet to hear of.
class IwarpListener {
 public:
  explicit IwarpListener(CmId& owner);

  // An id on a wildcard address also hears the devices that appear later, as in Linux.
  void ServeNewDevices();
  // Reads the MPA request from a new stream. False if the id does not listen on that address.
  bool Take(StreamSource::Incoming incoming);
  // Tells the application of as many requests as it has room for.
  void Offer();

 private:
  struct Pending {
    LocalAddress local;
    SocketAddress peer;
    Charge half_open;
    std::unique_ptr<Handshake> handshake;
  };
  using List = std::list<Pending>;

  void OpenPort(StreamSource& source, const Device& device);
  void OnOutcome(List::iterator pending);

  CmId& id_;
  std::unique_ptr<StreamSource::Listener> port_;
  List silent_;
  List requested_;
};

}  // namespace verbsd::daemon
