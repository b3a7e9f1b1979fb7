#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "datapath/capture/tap.h"
#include "datapath/eal/dpdk.h"
#include "datapath/memory/client_memory.h"
#include "datapath/net/port.h"
#include "datapath/queues/context.h"
#include "datapath/queues/cq.h"
#include "datapath/queues/qp.h"
#include "datapath/worker/alarm.h"
#include "datapath/worker/idle_policy.h"
#include "datapath/worker/load_meter.h"
#include "datapath/worker/timer_wheel.h"
#include "protocol/wire/cm_mad.h"

struct rte_ring;

namespace verbsd::datapath {

// A management datagram for QP 1, on its way to the control thread.
struct ReceivedMad {
  uint16_t port;
  wire::Flow flow;
  wire::Mad mad;
};

// A thread that polls links and doorbells and runs the QPs of its contexts. It owns all that it
// touches; the control thread borrows that, between bursts, by holding a Pause.
class Worker {
 public:
  using Team = std::vector<std::unique_ptr<Worker>>;

  struct Options {
    PollContext poll_context;
    std::optional<int> cpu;
    int control_fd;  // An eventfd, written when there are MADs or neighbours to see to.
  };

  // While one lives, its holder may do whatever the worker could. A sleeping worker is not woken
  // for it, unless it leaves work behind.
  class Pause {
   public:
    explicit Pause(Worker& worker);
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Worker& worker_;
  };

  // `team` will have `team_size` members, of which this is the next.
  Worker(const Dpdk& dpdk, const Team& team, size_t team_size, const Options& options);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  void Start();
  void Stop();

  size_t index() const { return index_; }
  size_t team_size() const { return outboxes_.size(); }
  // A QP's number names its worker, so any worker knows where a packet belongs.
  bool Serves(uint32_t qp) const { return WorkerOf(qp) == index_; }
  const LoadMeter& load() const { return load_; }
  // Wakes it, if it sleeps.
  void Interrupt();

  // All that follows is for the worker's own thread, or under a Pause.

  Time now() const { return now_; }
  rte_mempool* pool() const { return pool_; }
  Staging& staging() { return staging_; }
  iwarp::Scratch& scratch() { return *scratch_; }
  TimerWheel& timers() { return timers_; }
  Tap& tap() { return tap_; }
  size_t context_count() const { return contexts_.size(); }

  Port& AddPort();
  Port& port(size_t index) const { return *ports_[index]; }
  size_t port_count() const { return ports_.size(); }
  Port* PortOwning(const wire::IpAddress& address) const;
  void WakeOn(int fd);
  // Calls the handler with each edge's epoll events. Closing the socket must follow Unwatch.
  void Watch(int socket, std::function<void(uint32_t)> handler);
  void Unwatch(int socket) { sockets_.erase(socket); }
  // The sockets that have outlived their QPs, oldest first. Their handlers own them.
  std::vector<std::weak_ptr<UniqueFd>>& orphans() { return orphans_; }

  void Add(Context& context);
  void Remove(Context& context);
  void Add(Qp& qp);
  void Remove(Qp& qp);
  Qp* FindQp(uint32_t number) const;
  bool IsQpNumberFree(uint32_t number) const;

  void Schedule(Qp& qp) {
    if (!qp.ListHook<Qp>::is_linked()) runnable_.push_back(qp);
  }
  // Watches the context's doorbells until the next sleep.
  void Attend(Context& context);
  void NotifyAfterBurst(Cq& cq) {
    if (!cq.ListHook<Cq>::is_linked()) to_notify_.push_back(cq);
  }
  // Programs post, and at once disconnect, deregister or destroy. They count on the request having
  // left, as it would have on hardware. So these send what is posted ahead of every other QP: on
  // one QP, or on those of a context that have a request which uses `key`, or any request.
  void CatchUp(Qp& qp);
  void CatchUp(Context& context, std::optional<uint32_t> key = std::nullopt);
  // Passes on the packets that wait in its links and its inbox.
  void DrainQueues();
  void CallControl() { control_wanted_ = true; }
  std::vector<ReceivedMad> TakeMads();

  // Takes a checked packet for one of this worker's QPs.
  void Deliver(Port& port, const wire::Datagram& datagram, const wire::Packet& packet);
  // Passes a checked datagram to the worker of its QP, which may be this one.
  void Forward(Port& port, uint32_t source_qp, uint32_t qp, rte_mbuf* datagram);
  void PostTo(size_t worker, Port& port, rte_mbuf* datagram);
  // Passes a copy of a multicast datagram to every worker.
  void ForwardToAll(Port& port, const rte_mbuf* datagram);

 private:
  size_t WorkerOf(uint32_t qp) const { return qp % outboxes_.size(); }

  void Run();
  bool RunBurst();
  bool PollInbox();
  bool PollLinks();
  bool PollDoorbells();
  bool RunQps();
  uint32_t RunOutOfTurn(Qp& qp);
  void FinishBurst();
  void AnnounceSleep();
  void Sleep(std::unique_lock<std::mutex>& lock);
  void Nap(std::unique_lock<std::mutex>& lock);
  bool FinishTransmit();
  // True if a doorbell rang.
  bool WaitForEvents(Time until, std::unique_lock<std::mutex>* lock);

  void DeliverTo(Qp& qp, const wire::Datagram& datagram, const wire::Packet& packet);
  void DeliverMad(Port& port, const wire::Datagram& datagram, const wire::Packet& packet);
  void SettleReceiver();
  void FlushOutbox(size_t worker);

  const Team& team_;
  const size_t index_;
  const Options options_;
  rte_mempool* const pool_;
  rte_ring* const inbox_;
  UniqueFd epoll_;
  UniqueFd interrupt_fd_ = MakeEventFd();
  Alarm alarm_;
  std::thread thread_;

  std::mutex running_;  // The worker holds it, except while it sleeps or is paused.
  std::atomic<bool> pause_wanted_ = false;
  std::atomic<uint32_t> pauses_ended_ = 0;
  std::atomic<bool> asleep_ = false;
  bool stopping_ = false;

  Time now_{};
  Time asleep_until_{};
  Time events_checked_{};
  Time links_quiet_until_{};  // A drained link is left alone until then.
  TimerWheel timers_;
  std::vector<std::unique_ptr<Port>> ports_;
  absl::flat_hash_map<int, Context*> contexts_;  // By doorbell descriptor.
  absl::flat_hash_map<int, std::function<void(uint32_t)>> sockets_;
  std::vector<std::weak_ptr<UniqueFd>> orphans_;
  List<Context, Context> attended_;
  size_t attended_count_ = 0;
  absl::flat_hash_map<uint32_t, Qp*> qps_;
  List<Qp, Qp> runnable_;
  List<Cq, Cq> to_notify_;
  Qp* receiver_ = nullptr;  // Has taken packets, and has not settled.
  IdlePolicy idle_{options_.poll_context};
  std::vector<Burst> outboxes_;
  std::vector<ReceivedMad> mads_;
  bool control_wanted_ = false;
  LoadMeter load_;
  Tap tap_;
  Staging staging_;
  // Left untouched, so that it takes no memory until there is iWARP traffic.
  std::unique_ptr<iwarp::Scratch> scratch_ = std::make_unique_for_overwrite<iwarp::Scratch>();
};

}  // namespace verbsd::datapath
