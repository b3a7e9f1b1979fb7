#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "datapath/fault/qp_faults.h"
#include "datapath/os/timer_wheel.h"
#include "protocol/roce/base/port.h"

namespace verbsd::datapath {

class RocePort;
class RoceQp;

// Stands between one QP and its port while faults cover the QP. It loses, damages, copies and
// delays the packets of both directions.
class FaultyPort final : public roce::Port, private roce::PacketSink, private Timer {
 public:
  FaultyPort(RoceQp& qp, QpFaults& faults);
  // The packets that the QP has sent are on their way, and so do not go with it.
  ~FaultyPort() override;

  // Takes a packet or a train that has come for the QP, in the QP's receive batch.
  void Receive(const wire::Envelope& envelope, const wire::Packet& train);
  // Lets all delayed packets pass now. No receive batch may be open.
  void Hurry() { Release(kNever); }

  roce::PacketWriter Open(const wire::Flow& flow, roce::Peer* peer, size_t max_payload) override;
  std::shared_ptr<roce::Peer> PeerAt(const wire::IpAddress& host) override;
  size_t worker() const override;
  uint32_t queue_capacity() const override;
  roce::bulk::Pool* BulkPoolFor(const wire::IpAddress& host) override;
  bool uses_ecn() const override;
  bool prefers_equal_sizes() const override;
  uint32_t active_mtu() const override;

 private:
  // A view of a packet. One that is going out has only `payload`, which is its whole UDP payload.
  struct Passenger {
    wire::Envelope envelope;
    wire::Packet packet;
    bool corrupted = false;
  };
  // A copy of a packet, which counts against the limit of the fault that has delayed it.
  struct Delayed {
    Delayed(const Passenger& original, std::shared_ptr<Fault> by);
    Delayed(Delayed&&) = delete;
    ~Delayed() { fault->Unhold(SizeOf(passenger)); }

    static size_t SizeOf(const Passenger& passenger);

    std::shared_ptr<Fault> fault;
    std::vector<uint8_t> bytes;
    Passenger passenger;
  };
  struct Line {
    std::multimap<Time, Delayed> waiting;
    Time last_due{};  // Only a reordered packet is overtaken, whatever the jitter.
  };

  MutableBytes Reserve(size_t size) override;
  void Commit() override;
  void OnExpiry(Time now) override { Release(now); }

  void Admit(verbs::Direction direction, Passenger passenger, verbs::Traffic traffic,
             const Ends& ends);
  void RecordLoss(verbs::Direction direction, const Passenger& passenger) const;
  void Pass(verbs::Direction direction, const Passenger& passenger);
  // Returns whether any packet was due.
  bool Release(verbs::Direction direction, Time until);
  void Release(Time until);

  RoceQp& qp_;
  RocePort& port_;
  QpFaults& faults_;
  std::array<Line, 2> lines_;

  wire::Flow flow_;
  MutableBytes reserved_;
  std::array<uint8_t, wire::kMaxMtu + wire::kMaxXrcOverhead> buffer_{};
};

}  // namespace verbsd::datapath
