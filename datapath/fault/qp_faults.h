#pragma once

#include <array>
#include <functional>
#include <list>
#include <memory>
#include <random>
#include <vector>

#include "datapath/fault/fault.h"
#include "protocol/counters.h"
#include "protocol/evidence.h"

namespace verbsd::datapath {

using Faults = std::vector<std::shared_ptr<Fault>>;

// The two ends of a QP's traffic. Within the daemon, each has a number that no other end has.
struct Ends {
  wire::IpAddress peer;
  uint64_t own_number = 0;
  uint64_t peer_number = 0;  // It is zero if the peer is not in this daemon.
};

// The faults that cover one QP. It chooses which WRs and packets they hit, and counts the hits.
class QpFaults final : public verbs::FaultInjector {
 public:
  struct Packet {
    verbs::Direction direction;
    verbs::Traffic traffic;
    size_t size;
    Ends ends;
    bool is_ecn_capable;
    bool is_in_stream;  // TCP's flow control keeps such a packet from overflowing a queue.
  };
  struct Verdict : verbs::Fate {
    std::shared_ptr<Fault> delayed_by;
  };

  QpFaults(wire::QpNumber qp, ibv_qp_type type, std::function<Ends()> ends,
           DeviceCounters& counters)
      : qp_(qp), type_(type), ends_(std::move(ends)), counters_(counters) {}

  // `faults` must be in the order of their numbers. Returns whether one that delays has gone.
  bool Replace(const Faults& faults);

  std::optional<ibv_wc_status> OnSend(const verbs::SendRequest& request,
                                      bool is_behind_others) override;
  Failure<ibv_wc_status> OnReceive() override;
  verbs::Fate OnFpdu(Time now, verbs::Direction direction, verbs::Traffic traffic,
                     size_t size) override;
  Verdict OnPacket(Time now, const Packet& packet);
  // Adds what the faults have done to a QP that is waiting for its peer.
  void AddTo(Evidence& evidence) const;

 private:
  // One fault, with this QP's random choices for each direction.
  struct Binding {
    explicit Binding(std::shared_ptr<Fault> covering);
    Binding(Binding&&) = delete;
    ~Binding() { fault->RemoveSender(sender); }

    std::shared_ptr<Fault> fault;
    std::array<std::minstd_rand, 2> choices;
    uint64_t sender = 0;  // The fault knows the QP by this number.
  };

  // What the faults have in store for one WR.
  struct Plan {
    ibv_wc_status status = IBV_WC_SUCCESS;
    Faults set_off;
    bool is_announced = false;  // The control thread has been told of those.
  };

  Plan PlanFor(verbs::Traffic traffic, const wire::IpAddress& peer);
  bool TakeTurn(Fault& fault);
  static bool Meets(Binding& binding, const Packet& packet);
  void Impair(Binding& binding, const Packet& packet, Verdict& verdict);
  void Hit(Fault& fault, DeviceCounter counter);

  const wire::QpNumber qp_;
  const ibv_qp_type type_;
  const std::function<Ends()> ends_;
  DeviceCounters& counters_;
  std::list<Binding> bindings_;
  std::optional<Plan> next_send_;
  // When a fault that could silence a peer last took a packet, and when one was long delayed.
  Time silenced_at_{};
  Time held_up_at_{};
};

}  // namespace verbsd::datapath
