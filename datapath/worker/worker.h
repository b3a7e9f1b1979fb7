#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "datapath/queues/scheduler.h"
#include "datapath/roce/roce_port.h"
#include "datapath/stream/kernel_stream.h"
#include "datapath/worker/idle_policy.h"
#include "datapath/worker/load_meter.h"
#include "protocol/iwarp/scratch.h"

namespace verbsd::datapath {

// All the state of one worker. No part knows the Worker, so a test can build them with no thread.
struct WorkerParts {
  WorkerParts(
      rte_mempool* pool, std::deque<Inbox>& inboxes, size_t index,
      std::function<void()> prepare_thread = [] {});

  Context::Services services() { return {loop, scheduler, capture, staging}; }
  // Delivers a burst from the inbox and from each link, and returns whether there was any.
  bool ReceivePackets(bool poll_all_links);
  // Sends the packets and the completion events that the burst has queued. With `more`, another
  // burst follows at once.
  void FinishBurst(bool more = false);
  // Delivers all the packets that are waiting.
  void DrainQueues();

  EventLoop loop;
  Capture capture;
  Carriers carriers;
  // This is left uninitialised, so that it takes no memory until there is iWARP traffic.
  std::unique_ptr<iwarp::Scratch> scratch = std::make_unique_for_overwrite<iwarp::Scratch>();
  Staging staging{carriers, &scratch->incoming};
  Scheduler scheduler;
  Mailbox mailbox;
  InterfaceSet interfaces;
  RoceDemux roce{loop, mailbox, capture};
  KernelSockets sockets{loop};
};

// A loop that polls its parts and sleeps when they are idle. It stays on one thread until a client
// stalls that thread: see Carriers. Other threads need a Pause.
class Worker {
 public:
  struct Options {
    IdlePolicy::Options idle;
    std::optional<int> cpu;
  };

  Worker(rte_mempool* pool, std::deque<Inbox>& inboxes, size_t index, const Options& options);
  ~Worker() { Stop(); }

  void Start();
  void Stop();

  // Any thread may call these three.
  size_t index() const { return parts_.mailbox.worker(); }
  const LoadMeter& load() const { return load_; }
  void Wake() { inbox_.Wake(); }
  // Only the control thread changes this, so that thread may read it with no pause.
  size_t context_count() const { return parts_.scheduler.context_count(); }

 private:
  friend class Pause;

  using Lock = std::unique_lock<std::mutex>;

  void OnNewThread();
  void Run();
  bool RunBurst();
  void AfterWork(Lock& lock);
  void LookForArrivals();
  void Idle(Lock& lock);
  void Sleep(Lock& lock, Context* claimant);
  void Nap(Lock& lock, Context& claimant);
  void PollEvents(Time until, Lock* lock = nullptr);
  void BeginPause();
  void EndPause();

  const Options options_;
  WorkerParts parts_;
  Inbox& inbox_;
  EventLoop::Watch wake_watch_{parts_.loop, inbox_.wake_fd(), EPOLLIN | EPOLLET, [] {}};
  IdlePolicy idle_{options_.idle};
  LoadMeter load_;
  bool poll_all_links_ = false;
  bool napped_ = false;  // The worker has done no work since it napped while idle.
  Time looked_{};        // When the worker last looked for arrivals, by either means.
  Time events_polled_{};
  Time asleep_until_{};
  bool stopping_ = false;

  // The worker holds this, except while it sleeps or is paused. It may change threads meanwhile,
  // which the C library's plain mutex allows.
  std::mutex running_;
  std::atomic<bool> pause_wanted_ = false;
  std::atomic<uint32_t> pauses_ended_ = 0;
  unsigned pause_depth_ = 0;
  std::optional<unsigned> lcore_;
};

class Workers {
 public:
  Workers(rte_mempool* pool, const std::vector<Worker::Options>& options);

  auto begin() { return workers_.begin(); }
  auto end() { return workers_.end(); }
  size_t size() const { return workers_.size(); }
  Worker& operator[](size_t index) { return workers_[index]; }
  Worker& OfQp(wire::QpNumber number) { return workers_[WorkerOfQp(number, size())]; }

 private:
  std::deque<Inbox> inboxes_;
  std::deque<Worker> workers_;
};

}  // namespace verbsd::datapath
