#pragma once

#include <cstdint>
#include <vector>

#include "datapath/capture/tap_ring.h"

namespace verbsd::datapath {

class Context;
class Qp;

// Copies what happens on one worker to whoever is capturing or tracing. With nobody listening, a
// call costs one branch. Datagrams start at the IP header, and ports go by their index.
class Tap {
 public:
  using Kind = TapRecord::Kind;

  // While one lives, whatever is sent is the QP's.
  class Turn {
   public:
    Turn(Tap& tap, const Qp& qp) : tap_(tap) { tap_.running_ = &qp; }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { tap_.running_ = nullptr; }

   private:
    Tap& tap_;
  };

  void Add(TapRing& ring, const TapFilter& filter);
  void Remove(const TapRing& ring);
  bool is_on() const { return !listeners_.empty(); }

  void OnSent(uint16_t port, Bytes datagram) {
    if (is_on()) RecordSent(port, datagram);
  }
  // A well-formed datagram has reached a port, which did not send it itself.
  void OnArrival(uint16_t port, Bytes datagram) {
    if (is_on()) RecordForDevice(port, Kind::kReceived, datagram);
  }
  // One that the port's own checks refused.
  void OnDropped(uint16_t port, Bytes datagram) {
    if (is_on()) RecordForDevice(port, Kind::kDropped, datagram);
  }
  // A datagram has reached a QP, or something else has happened to it.
  void OnQp(const Qp& qp, Kind kind, Bytes body) {
    if (is_on()) RecordForQp(qp, kind, body);
  }
  void OnQp(const Context& context, uint32_t qp, Kind kind, Bytes body) {
    if (is_on()) RecordForQp(context, qp, kind, body);
  }
  // Without `for_device`, only those who follow the QP see it.
  void OnStream(const Qp& qp, bool for_device, bool sent, const StreamPlace& place, Bytes bytes);

 private:
  struct Listener {
    TapRing* ring;
    TapFilter filter;
  };

  void RecordSent(uint16_t port, Bytes datagram);
  void RecordForDevice(uint16_t port, Kind kind, Bytes head, Bytes rest = {});
  void RecordForQp(const Qp& qp, Kind kind, Bytes head, Bytes rest = {});
  void RecordForQp(const Context& context, uint32_t qp, Kind kind, Bytes head, Bytes rest = {});

  std::vector<Listener> listeners_;
  const Qp* running_ = nullptr;
};

}  // namespace verbsd::datapath
