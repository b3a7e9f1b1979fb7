#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "datapath/capture/tap.h"
#include "datapath/queues/context.h"
#include "datapath/queues/work_rings.h"
#include "datapath/stream/stream.h"
#include "datapath/worker/timer_wheel.h"
#include "protocol/iwarp/queue_pair.h"
#include "protocol/roce/queue_pair.h"

namespace verbsd::datapath {

class Cq;
class Srq;

// Joins a QP's state machine to its application's rings and to its worker's scheduler and timers.
class Qp final : public verbs::QpOwner,
                 public Timer,
                 public ListHook<Qp>,
                 public ListHook<Context> {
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
    bool iwarp;
    uint32_t opcodes;  // A bit for each ibv_wr_opcode that it takes.
  };

  // How the CM holds an iWARP QP, which is null once that has left the connection.
  struct Tether {
    Qp* qp;
    std::function<void()> on_cut;
  };

  Qp(Context& context, const Spec& spec);
  Qp(const Qp&) = delete;
  Qp& operator=(const Qp&) = delete;
  ~Qp() override;

  Context& context() const { return context_; }
  verbs::QueuePair& state_machine() const { return *transport_; }
  // For a RoCE QP.
  roce::QueuePair& roce() const { return static_cast<roce::QueuePair&>(*transport_); }
  // Null for a RoCE QP.
  iwarp::QueuePair* iwarp() const {
    return spec_.iwarp ? static_cast<iwarp::QueuePair*>(transport_.get()) : nullptr;
  }
  // Its far end, in words. Empty if it has none.
  std::string peer() const;
  // The capacity is what the rings really hold.
  const Spec& spec() const { return spec_; }
  const std::array<abi::RingLayout, 2>& layouts() const { return layouts_; }
  const Arena::Block& block() const { return block_; }
  const EventSource& events() const { return events_; }

  const RingReader& requests() const { return send_ring_.reader(); }
  bool HasRequestUsing(uint32_t key) { return send_ring_.HasRequestUsing(key); }

  // Gives the QP a turn at sending. Returns how much of the budget it used.
  uint32_t Run(Time now, uint32_t budget);
  // Ends a run of received packets.
  void Settle();

  // Gives an idle iWARP QP its connection. `on_cut` may be called on either thread.
  std::shared_ptr<Tether> Connect(std::unique_ptr<Stream> stream, const iwarp::Agreement& agreement,
                                  std::string peer, std::function<void()> on_cut);
  void OnStreamNews();

  void OnExpiry(Time now) override;
  void Wake() override;
  void OnStateChange(ibv_qp_state state) override;
  void OnEvent(ibv_event_type event) override;
  void OnFailure(ibv_wc_status status, const char* why) override;

 private:
  Tap& tap() const;
  void AfterActivity();
  void CutTether();

  Context& context_;
  Spec spec_;
  EventSource events_;
  std::array<abi::RingLayout, 2> layouts_;
  Arena::Block block_;
  SendRing send_ring_;
  std::optional<ReceiveRing> receive_ring_;
  std::shared_ptr<Tether> tether_;
  std::string stream_peer_;
  std::unique_ptr<verbs::QueuePair> transport_;
};

}  // namespace verbsd::datapath
