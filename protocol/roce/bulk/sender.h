#pragma once

#include <cstdint>
#include <optional>

#include <absl/functional/function_ref.h>
#include <boost/circular_buffer.hpp>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/reorder_window.h"
#include "protocol/roce/congestion/round_trip.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce::bulk {

// The sending end of a leg: it assigns bulk sequence numbers (BSNs), and detects loss. It keeps no
// payload: the requester or responder rebuilds a packet from its PSN.
class Sender {
 public:
  // Lost requests, or lost responses, with consecutive PSNs.
  struct LostRange {
    bool responses;
    uint32_t psn;
    uint32_t count;
    wire::Psn bsn;
  };
  // Sends as much of a range as it can, from the front, through Encapsulate.
  using Retransmit = absl::FunctionRef<void(const LostRange&)>;

  // What a status has revealed.
  struct Report {
    uint32_t arrived = 0;
    uint32_t lost = 0;
    Time newest_lost{};         // The latest time at which any of the lost packets was sent.
    uint8_t most_attempts = 0;  // The most that any of them had been retransmitted.
    // The PSN of the last request that the peer's leg has newly passed to RC, or given up on.
    std::optional<uint32_t> delivered_psn;
  };

  explicit Sender(QueuePair& qp) : qp_(qp), equalises_sizes_(qp.port().prefers_equal_sizes()) {}

  // Each turn starts with this. It returns the packets sent, which are at most `quota`.
  uint32_t RetransmitLost(Time now, uint32_t quota, Retransmit retransmit);
  // Lets Encapsulate take `quota` new packets, which fill a window of this size.
  void Permit(uint32_t quota, uint32_t window);
  // Makes a packet a leg packet, with a BETH and any filler. Its `ack_request` then asks for a
  // status. The packet may lead a train of up to `count`, whose allowed length this returns.
  uint32_t Encapsulate(wire::Packet& packet, size_t payload_size, uint32_t count);
  // The last `count` packets that Encapsulate took could not be built.
  void TakeBack(uint32_t count);
  void SendResync(Time now);

  // Samples the RTT, and returns nothing for a status that is out of date.
  std::optional<Report> OnStatus(Time now, const wire::Packet& status, RoundTrip& round_trip);

  bool idle() const { return sent_.empty(); }
  wire::Psn next() const { return oldest_ + std::ssize(sent_); }  // The BSN of the next new packet.
  uint32_t in_flight() const { return in_flight_; }
  // The new packets that the peer has granted room for, should they arrive out of order.
  uint32_t span_left() const { return static_cast<uint32_t>(std::max(span_end_, next()) - next()); }
  // Returns whether a packet in flight has asked for a status.
  bool awaits_status() const { return in_flight_ > since_ack_request_; }
  Time last_sent() const { return last_timestamp_; }
  Duration reorder_window() const { return reorder_.width(); }

 private:
  // A status replaces this at once. It lets a QP send as much as a standard one could.
  static constexpr uint32_t kFirstSpan = 256;

  enum class State : uint8_t { kInFlight, kArrived, kLost, kAbandoned };

  struct Sent {
    bool may_yet_arrive() const { return state == State::kInFlight || state == State::kLost; }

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

  Time TakeEcho(const wire::Packet& status, RoundTrip& round_trip);
  void Acknowledge(size_t count, Bytes bitmap, Time echoed, Report& report);
  void FindLosses(Report& report);

  QueuePair& qp_;
  bool equalises_sizes_;  // Packets that are nearly full get filler, so that all have one size.
  ReorderWindow reorder_;

  boost::circular_buffer<Sent> sent_;  // It starts at BSN `oldest_`, which the peer expects.
  wire::Psn oldest_;
  wire::Psn span_end_{kFirstSpan};
  uint32_t in_flight_ = 0;
  uint32_t lost_ = 0;
  Time newest_arrived_{};  // The latest send time of any packet that has arrived.

  Time now_{};
  Time last_timestamp_{};
  size_t retransmit_index_ = SIZE_MAX;  // The entry of `sent_` being retransmitted, if any.
  uint32_t quota_ = 0;
  uint32_t ack_interval_ = 0;
  uint32_t since_ack_request_ = 0;

  Resyncs unechoed_;
  uint8_t resyncs_ = 0;
};

}  // namespace verbsd::roce::bulk
