#pragma once

#include <cstdint>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "datapath/queues/context.h"
#include "datapath/queues/cq.h"
#include "datapath/queues/qp.h"
#include "datapath/queues/shared_core.h"

namespace verbsd::datapath {

// One worker's run queue. It polls the contexts' doorbells, and shares the worker round robin on
// two levels: among the contexts that have work, and within each among its QPs. So a program gets
// no more of the worker by having more QPs.
class Scheduler {
 public:
  void OnContextCreated() { ++context_count_; }
  void OnContextDestroyed(Context& context);
  size_t context_count() const { return context_count_; }
  void Add(Qp& qp) { qps_[qp.spec().number] = &qp; }
  void Remove(Qp& qp) { qps_.erase(qp.spec().number); }
  Qp* FindQp(wire::QpNumber number) const;

  // Polls the context's doorbells until the next sleep, which spares its shim the eventfd write.
  void StartPolling(Context& context);
  bool is_polling_any() const { return polled_count_ != 0; }
  bool is_polling_all() const { return polled_count_ == context_count_; }
  // Both schedule the QPs whose doorbells have rung, and return whether there were any.
  bool PollDoorbells();
  bool StopPolling();
  // Tells the shims again that the worker is polling.
  void EndNap();
  // The shim has written the context's eventfd.
  void OnDoorbellInterrupt(Context& context);
  SharedCore& shared_core() { return shared_core_; }

  void Schedule(Qp& qp) {
    if (qp.ListHook<Runnable>::is_linked()) return;
    Context& context = qp.context();
    context.runnable_qps().push_back(qp);
    if (!context.ListHook<Runnable>::is_linked()) runnable_.push_back(context);
  }
  bool has_runnable_qps() const { return !runnable_.empty() || !served_.empty(); }
  // Gives contexts their turns, until they have sent about a burst of packets.
  void RunQps(Time now);

  // Programs post a request and at once disconnect, deregister or destroy, counting on it having
  // left, as it would have on hardware. So these send what is posted, ahead of all other QPs: on
  // one QP, or on those of a context that have a request which uses `key`, or any request.
  // If a stall prevents that, they refuse with abi::kAskAgain.
  void CatchUp(Qp& qp);
  void CatchUp(Context& context, std::optional<verbs::MemoryKey> key = std::nullopt);
  // The same, for a caller that cannot wait for a stall to end.
  void TryToCatchUp(Qp& qp);

  void NotifyAfterBurst(Cq& cq) {
    if (!cq.ListHook<Cq>::is_linked()) cqs_to_notify_.push_back(cq);
  }
  void NotifyCqs(Time now);

 private:
  uint32_t RunTurn(Context& context, Time now);
  uint32_t RunOutOfTurn(Qp& qp);

  size_t context_count_ = 0;
  List<Context> polled_;
  size_t polled_count_ = 0;
  SharedCore shared_core_;
  absl::flat_hash_map<wire::QpNumber, Qp*> qps_;
  List<Context, Runnable> runnable_;
  // These had a turn in the last burst and have work left. They rejoin `runnable_` only when the
  // next burst starts, so a context whose work arrived during their turn goes before them.
  List<Context, Runnable> served_;
  List<Cq> cqs_to_notify_;
};

}  // namespace verbsd::datapath
