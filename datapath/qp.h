#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "datapath/context.h"
#include "datapath/tap.h"
#include "datapath/timer_wheel.h"
#include "datapath/work_rings.h"
#include "protocol/roce/queue_pair.h"

namespace verbsd::datapath {

class Cq;
class Srq;

// Joins a QP's state machine to its application's rings and to its worker's scheduler and timers.
class Qp final : public verbs::QpOwner, public Timer, public ListHook<Qp> {
 public:
  struct Spec {
    uint32_t handle;
    uint32_t number;
    uint64_t user_handle;
    ibv_qp_type type;
    uint32_t pd;
    bool signal_all;
    ibv_qp_cap capacity;
    Cq* send_cq;
    Cq* receive_cq;
    Srq* srq;  // May be null.
  };

  Qp(Context& context, const Spec& spec);
  Qp(const Qp&) = delete;
  Qp& operator=(const Qp&) = delete;
  ~Qp() override;

  Context& context() const { return context_; }
  roce::QueuePair& transport() const { return *transport_; }
  // The capacity is what the rings really hold.
  const Spec& spec() const { return spec_; }
  const std::array<abi::RingLayout, 2>& layouts() const { return layouts_; }
  const Arena::Block& block() const { return block_; }
  const EventSource& events() const { return events_; }

  // Gives the QP a turn at sending. Returns how much of the budget it used.
  uint32_t Run(Time now, uint32_t budget);
  // Ends a run of received packets.
  void Settle();

  void OnExpiry(Time now) override;
  void Wake() override;
  void OnStateChange(ibv_qp_state state) override;
  void OnEvent(ibv_event_type event) override;
  void OnFailure(ibv_wc_status status, const char* why) override;

 private:
  Tap& tap() const;
  void AfterActivity();

  Context& context_;
  Spec spec_;
  EventSource events_;
  std::array<abi::RingLayout, 2> layouts_;
  Arena::Block block_;
  SendRing send_ring_;
  std::optional<ReceiveRing> receive_ring_;
  std::unique_ptr<roce::QueuePair> transport_;
};

}  // namespace verbsd::datapath
