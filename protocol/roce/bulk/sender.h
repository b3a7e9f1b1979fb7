#pragma once

#include <cstdint>
#include <memory>

#include <absl/functional/function_ref.h>
#include <boost/circular_buffer.hpp>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/flight_limit.h"
#include "protocol/roce/bulk/pool.h"
#include "protocol/roce/bulk/reorder_window.h"
#include "protocol/roce/congestion/round_trip.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce::bulk {

// The sending end of a leg: it assigns bulk sequence numbers (BSNs), obeys the peer's grant, and
// detects loss. It keeps no payload: the requester or responder rebuilds a packet from its PSN.
class Sender {
 public:
  // Lost requests, or lost responses, with consecutive PSNs.
  struct LostRange {
    bool responses;
    uint32_t psn;
    uint32_t count;
  };

  Sender(QueuePair& qp, const std::shared_ptr<RemoteHost>& peer);

  // The QP calls this before it sends new packets. `retransmit` sends as much of a range as it can,
  // from the front, through Encapsulate. Returns the packets sent.
  uint32_t RetransmitLost(Time now, uint32_t budget,
                          absl::FunctionRef<void(const LostRange&)> retransmit);
  // Returns how many new packets may be sent. If none, the QP's owner is woken when that changes.
  uint32_t SendQuota();
  void BypassSharedWindow(uint32_t packets) { share_.BypassSharedWindow(packets); }
  // Makes a packet a leg packet, with a BETH and any filler. Its `ack_request` then asks for a
  // status. The packet may lead a train of up to `count`, whose allowed length this returns.
  uint32_t Encapsulate(wire::Packet& packet, size_t payload_size, uint32_t count = 1);
  // From now on, packets that are nearly full get filler, so that they all have one size.
  void EqualiseSizes() { equalises_sizes_ = true; }
  bool equalises_sizes() const { return equalises_sizes_; }
  void EndTurn();
  void ReleaseSharedWindow() {
    share_.Hold(0);
    share_.EndTurn();
  }

  void OnStatus(Time now, const wire::Packet& status);
  void ResetProbeBackoff() { probes_ = 0; }

  Time deadline() const;
  void OnDeadline(Time now);

  bool idle() const { return sent_.empty(); }
  // The peer has been silent for StallTime. The leg takes no new packet until a status arrives.
  bool stalled() const { return stalled_; }

 private:
  enum class State : uint8_t { kInFlight, kArrived, kLost, kAbandoned };

  struct Sent {
    Time time;  // Timestamps are unique, so they also give the order of sending.
    uint32_t psn;
    bool response;
    uint8_t attempt = 0;
    State state = State::kInFlight;
  };

  struct Resyncs {
    uint32_t count = 0;
    Time first_sent{};
    Time last_sent{};
  };

  Time NextTimestamp() { return last_timestamp_ = std::max(now_, last_timestamp_ + Duration(1)); }
  LostRange LostRangeAt(size_t index, uint32_t limit) const;
  uint8_t FillerFor(const wire::Packet& packet, size_t payload_size) const;
  void SetState(Sent& sent, State state);
  void SendResync();
  void UpdateShare();

  Time TakeEcho(const wire::Packet& status);
  void Acknowledge(size_t count, Bytes bitmap, Time echoed);
  void FindLosses();

  wire::Psn next() const { return oldest_ + std::ssize(sent_); }

  QueuePair& qp_;
  PathWindow& granted_;  // All legs to the host share this window.
  PathWindow::Share share_;
  FlightLimit limit_;
  RoundTrip round_trip_;
  ReorderWindow reorder_;

  boost::circular_buffer<Sent> sent_;  // It starts at BSN `oldest_`, which the peer expects.
  wire::Psn oldest_;
  wire::Psn grant_end_{PathWindow::kGrant};
  uint32_t in_flight_ = 0;
  uint32_t lost_ = 0;
  Time newest_arrived_{};  // The latest send time of any packet that has arrived.

  Time now_{};
  Time last_timestamp_{};
  size_t retransmit_index_ = SIZE_MAX;  // The entry of `sent_` being retransmitted, if any.
  uint32_t quota_ = 0;
  uint32_t since_ack_request_ = 0;

  Time silent_since_{};
  Resyncs unechoed_;
  uint8_t resyncs_ = 0;
  uint8_t probes_ = 0;  // The probes since the peer's last packet.
  bool stalled_ = false;
  bool equalises_sizes_ = false;
};

}  // namespace verbsd::roce::bulk
