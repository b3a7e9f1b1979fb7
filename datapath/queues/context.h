#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <vector>

#include "datapath/capture/capture.h"
#include "datapath/memory/client_memory.h"
#include "datapath/net/worker_interface.h"
#include "datapath/queues/arena.h"
#include "datapath/queues/event_pipe.h"
#include "protocol/verbs/key_table.h"
#include "verbs_shim/abi/messages.h"
#include "verbs_shim/abi/testing.h"

namespace verbsd::datapath {

class Cq;
class Qp;
class Scheduler;
class SharedCore;
struct Active;  // These tag the lists that a Qp or a Cq can be in.
struct Runnable;
struct Awaited;
struct Held;
struct HeldByPeer;

// An object that asynchronous events can be about. libibverbs will not destroy one until the
// application has acknowledged as many events as the daemon reports that it has read.
struct EventSource {
  uint64_t user_handle = 0;
  uint32_t events = 0;
};

// The `verbsctl run` that is testing a program. Any thread may call it.
class Witness {
 public:
  virtual ~Witness() = default;
  virtual void OnTraffic() = 0;
  // Returns whether the run checks for that.
  virtual bool OnFinding(abi::Finding finding, const std::string& text) = 0;
};

// An ibv_context: one process's open device, as its worker sees it.
class Context : public ListHook<Context>, public ListHook<Runnable>, public ListHook<SharedCore> {
 public:
  // The parts of a worker that a context and its queues use.
  struct Services {
    EventLoop& loop;
    Scheduler& scheduler;
    Capture& capture;
    Staging& staging;
  };
  struct Client : Process {
    std::shared_ptr<Witness> witness;  // It may be null.
  };

  Context(const Services& services, const WorkerDevice& device, Arena& arena, UniqueFd memory,
          Client client);
  ~Context();

  EventLoop& loop() const { return services_.loop; }
  Scheduler& scheduler() const { return services_.scheduler; }
  Capture& capture() const { return services_.capture; }
  Capture::Subject SubjectOf(wire::QpNumber qp) const {
    return {device_.id, client_.pid, client_.uid, ToInteger(qp)};
  }
  const WorkerDevice& device() const { return device_; }
  const Client& client() const { return client_; }
  IncidentDesk& incidents() const { return device_.incidents; }
  Arena& arena() const { return arena_; }
  ClientMemory& memory() { return memory_; }
  verbs::KeyTable& keys() { return keys_; }
  EventPipe& async_events() { return async_events_; }

  void Count(DeviceCounter counter) const { device_.counters.device.Add(counter); }
  // Tells `verbsctl run --check`, if the program is under it.
  void ReportMisuse(abi::Finding finding, const std::string& text) const;
  // Has the shim ask before each of these calls, which have a bit for each abi::FastCall.
  void SetFaultyCalls(uint32_t calls) { area_.faulty_calls = calls; }
  void RaiseAsyncEvent(EventSource& source, ibv_event_type event);
  bool has_late_async_event() const { return async_events_.has_late_record(); }
  // Withdraws the source's unread events, and returns how many the application has read.
  uint32_t RetireEvents(const EventSource& source);

  void SetQp(uint32_t handle, Qp* qp);
  // The QPs whose doorbells have been seen, and whose requests may not all have completed.
  List<Qp, Active>& active_qps() { return active_qps_; }
  // The QPs that wait for a turn.
  List<Qp, Runnable>& runnable_qps() { return runnable_qps_; }

  int doorbell_fd() const { return doorbell_fd_.get(); }
  // Schedules the QPs whose doorbells have rung, and returns whether there were any.
  bool PollDoorbells();
  // abi::Doorbells explains these. What a program writes there can change only when the worker
  // runs.
  std::atomic<uint32_t>& worker_state() { return doorbells_.worker; }
  int program_cpu() const { return doorbells_.program_cpu.load(std::memory_order_relaxed); }
  void PublishNews() { doorbells_.news.store(++news_, std::memory_order_release); }
  bool is_waiting() const { return doorbells_.waits_after.load() == news_; }

  List<Cq, Awaited>& awaited_cqs() { return awaited_cqs_; }
  // Returns whether the program has yet to poll a completion that it awaits.
  bool IsBehind();

  // While its memory is stalled, a context shows no completion, and its QPs do nothing. Nor does
  // any QP that copies to or from it directly. All these wait here.
  bool is_stalled() const { return memory_.is_stalled(); }
  // Has the shim repeat its command later, if the context is stalled.
  void RefuseIfStalled() const {
    if (is_stalled()) Refuse(abi::kAskAgain, "the program's memory is stalled");
  }
  // Does so too, for a limited time, if the command needs a QP that waits for a stalled peer.
  void RefuseIfStalled(bool awaits_peer);
  List<Qp, Held>& held_qps() { return held_qps_; }
  List<Qp, HeldByPeer>& waiting_peers() { return waiting_peers_; }
  List<Cq, Held>& held_cqs() { return held_cqs_; }
  // The bytes of the packets that wait for its QPs.
  size_t& held_bytes() { return held_bytes_; }
  // Stalls the context for good, so that it can be destroyed a part at a time.
  void Close();
  bool is_closed() const { return closed_; }

  void OnPosted(uint32_t count);
  // Tells the scheduler if a peer's WRITE or atomic has landed where the program may be polling.
  void ReportRemoteWrites();

 private:
  void OnStallEnd(StallEnd end);

  Services services_;
  WorkerDevice device_;
  Arena& arena_;
  Client client_;
  Arena::Block area_block_;
  abi::ContextArea& area_ = *reinterpret_cast<abi::ContextArea*>(area_block_.data());
  abi::Doorbells& doorbells_ = area_.doorbells;
  ClientMemory memory_;
  verbs::KeyTable keys_;
  EventPipe async_events_;
  uint32_t news_ = 0;
  Time last_post_{};
  Time command_waits_until_ = kNever;  // For a stalled peer.
  UniqueFd doorbell_fd_ = MakeEventFd();
  EventLoop::Watch doorbell_watch_;
  std::vector<Qp*> qps_;  // These are indexed by handle, as the doorbell bits are.
  List<Qp, Active> active_qps_;
  List<Qp, Runnable> runnable_qps_;
  List<Cq, Awaited> awaited_cqs_;  // Those that may hold such a completion.
  List<Qp, Held> held_qps_;
  List<Qp, HeldByPeer> waiting_peers_;
  List<Cq, Held> held_cqs_;
  size_t held_bytes_ = 0;
  bool closed_ = false;
};

}  // namespace verbsd::datapath
