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
#include "protocol/wire/psn.h"

namespace verbsd::roce::bulk {

// The end of a leg that numbers packets, keeps to the peer's grant, and finds out which were lost.
// It keeps no payload: the requester and the responder make a lost packet again from its PSN.
class Sender {
 public:
  // Lost packets of one half of the QP, whose PSNs follow one another.
  struct Run {
    bool responses;
    uint32_t psn;
    uint32_t count;
  };

  Sender(QueuePair& qp, const std::shared_ptr<Peer>& peer);

  // A turn starts with the lost packets. `resend` sends, through Label, as many from the front of a
  // run as it still can. Returns how many went.
  uint32_t Repair(Time now, uint32_t budget, absl::FunctionRef<void(const Run&)> resend);
  // How many new packets may go. If none, the QP's owner is woken when some may.
  uint32_t Room();
  void JumpQueue(uint32_t packets) { share_.JumpQueue(packets); }
  // Moves a packet that is about to be sent onto the leg. Its `ack_request` asks for a status.
  void Label(wire::Packet& packet);
  void EndTurn();

  void OnStatus(Time now, const wire::Packet& status);
  // There is reason to try a silent peer again.
  void Rouse() { probes_ = 0; }

  Time deadline() const;
  void OnDeadline(Time now);

  bool idle() const { return sent_.empty(); }
  // The peer has long been silent. Until it is heard again, the leg takes no packet.
  bool stalled() const { return stalled_; }

 private:
  enum class Fate : uint8_t { kInFlight, kArrived, kLost, kGivenUp };

  struct Sent {
    Time time;  // No two are the same, so these also give the order.
    uint32_t psn;
    bool response;
    uint8_t attempt = 0;
    Fate fate = Fate::kInFlight;
  };

  struct Resyncs {
    uint32_t count = 0;
    Time first_sent{};
    Time last_sent{};
  };

  Time Stamp() { return last_stamp_ = std::max(now_, last_stamp_ + Duration(1)); }
  Run RunAt(size_t index, uint32_t most) const;
  void SetFate(Sent& sent, Fate fate);
  void SendResync();
  void UpdateShare();

  Time TakeEcho(const wire::Packet& status);
  void Acknowledge(size_t count, Bytes map, Time echoed);
  void FindLosses();

  wire::Psn next() const { return oldest_ + std::ssize(sent_); }

  QueuePair& qp_;
  PathWindow& granted_;  // For all legs to the host.
  PathWindow::Share share_;
  FlightLimit limit_;
  RoundTrip round_trip_;
  ReorderWindow reorder_;

  boost::circular_buffer<Sent> sent_;  // From `oldest_`, which the peer expects.
  wire::Psn oldest_;
  wire::Psn ungranted_{PathWindow::kGrant};
  uint32_t in_flight_ = 0;
  uint32_t lost_ = 0;
  Time newest_arrived_{};  // When it was sent.

  Time now_{};
  Time last_stamp_{};
  size_t repairing_ = SIZE_MAX;  // The index that Label uses again.
  uint32_t room_ = 0;
  uint32_t unasked_ = 0;  // Packets since one asked for a status.

  Time heard_{};
  Resyncs unechoed_;
  uint8_t resyncs_ = 0;
  uint8_t probes_ = 0;  // Since the peer was heard.
  bool stalled_ = false;
};

}  // namespace verbsd::roce::bulk
