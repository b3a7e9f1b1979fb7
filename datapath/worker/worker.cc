#include "datapath/worker/worker.h"

#include <pthread.h>
#include <rte_lcore.h>
#include <rte_mbuf.h>
#include <rte_ring.h>
#include <sched.h>
#include <sys/epoll.h>

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "datapath/os/scheduling.h"

// The poll loop, and how it sleeps and pauses. worker_delivery.cc has the way of a received packet.
namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kInboxSize = 2048;

// The packets that a QP may send before the next has its turn.
constexpr uint32_t kQuantum = kBurst;

// Catching up keeps everyone else waiting, so it sends no more than an idle worker could have in
// the time of a command or two: so many turns of a QP, and so many packets in all.
constexpr int kCatchUpTurns = 8;
constexpr uint32_t kCatchUpPackets = 1024;

// How long a socket, or a context that the worker is not watching, can go unheard while others keep
// it busy.
constexpr Duration kEventInterval = 50us;

// How soon to offer a link the frames that it could not take.
constexpr Duration kTransmitRetry = 50us;

constexpr Duration kNap = 30us;

// How long a worker that has other work takes a link that was empty to be empty still.
constexpr Duration kQuietTime = 20us;

}  // namespace

Worker::Pause::Pause(Worker& worker) : worker_(worker) {
  worker_.pause_wanted_.store(true);
  worker_.running_.lock();
  worker_.now_ = Now();
}

Worker::Pause::~Pause() {
  worker_.FinishBurst();
  const bool left_work = !worker_.runnable_.empty() || worker_.stopping_ ||
                         worker_.FinishTransmit() ||
                         worker_.timers_.NextExpiry() < worker_.asleep_until_;
  worker_.pause_wanted_.store(false);
  worker_.pauses_ended_.fetch_add(1);
  worker_.running_.unlock();
  worker_.pauses_ended_.notify_one();
  if (left_work) worker_.Interrupt();
}

Worker::Worker(const Dpdk& dpdk, const Team& team, size_t team_size, const Options& options)
    : team_(team),
      index_(team.size()),
      options_(options),
      pool_(dpdk.pool()),
      inbox_(rte_ring_create(absl::StrCat("inbox", index_).c_str(), kInboxSize, SOCKET_ID_ANY,
                             RING_F_SC_DEQ)),
      epoll_(CheckCall(epoll_create1(EPOLL_CLOEXEC), "creating a worker")),
      outboxes_(team_size) {
  if (inbox_ == nullptr) throw std::runtime_error("DPDK has no memory for a worker's inbox");
  WakeOn(interrupt_fd_.get());
  WakeOn(alarm_.fd());
}

Worker::~Worker() { rte_ring_free(inbox_); }

void Worker::Start() { thread_ = std::thread(&Worker::Run, this); }

void Worker::Stop() {
  if (!thread_.joinable()) return;
  {
    const Pause pause(*this);
    stopping_ = true;
  }
  thread_.join();
}

Port& Worker::AddPort() {
  return *ports_.emplace_back(std::make_unique<Port>(*this, static_cast<uint16_t>(ports_.size())));
}

Port* Worker::PortOwning(const wire::IpAddress& address) const {
  if (ports_.size() == 1 || address.is_link_local()) return nullptr;
  const auto found = std::ranges::find_if(ports_, [&](auto& port) { return port->Owns(address); });
  return found == ports_.end() ? nullptr : found->get();
}

// Edge-triggered, so that an eventfd never has to be read.
void Worker::WakeOn(int fd) {
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.fd = fd}};
  CheckCall(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "watching a descriptor");
}

void Worker::Watch(int socket, std::function<void(uint32_t)> handler) {
  epoll_event event{.events = EPOLLIN | EPOLLPRI | EPOLLOUT | EPOLLRDHUP | EPOLLET,
                    .data = {.fd = socket}};
  if (!sockets_.contains(socket)) {
    CheckCall(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event), "watching a socket");
  }
  sockets_[socket] = std::move(handler);
}

void Worker::Add(Context& context) {
  WakeOn(context.doorbell_fd());
  contexts_[context.doorbell_fd()] = &context;
}

void Worker::Remove(Context& context) {
  // Closing it would not be enough: the application has the eventfd too.
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, context.doorbell_fd(), nullptr);
  contexts_.erase(context.doorbell_fd());
  if (context.is_linked()) --attended_count_;
}

void Worker::Add(Qp& qp) { qps_[qp.spec().number] = &qp; }

void Worker::Remove(Qp& qp) { qps_.erase(qp.spec().number); }

Qp* Worker::FindQp(uint32_t number) const {
  const auto found = qps_.find(number);
  return found != qps_.end() ? found->second : nullptr;
}

bool Worker::IsQpNumberFree(uint32_t number) const {
  return !qps_.contains(number) && std::ranges::none_of(ports_, [&](auto& port) {
    return port->time_wait().Contains(number);
  });
}

void Worker::Run() {
  pthread_setname_np(pthread_self(), absl::StrCat("verbsd-w", index_).c_str());
  if (options_.cpu) PinToCpu(*options_.cpu);
  // One that never sleeps has no wake-up to win, and would only starve whatever shares its core.
  if (options_.poll_context != PollContext::kBusy) PreemptApplications(-20);
  rte_thread_register();  // For a mempool cache of its own.

  for (std::unique_lock lock(running_); !stopping_;) {
    now_ = Now();
    if (RunBurst()) {
      idle_.OnWork();
    } else if (const IdlePolicy::Step step = idle_.OnIdle(now_); step == IdlePolicy::Step::kNap) {
      Nap(lock);
    } else if (step == IdlePolicy::Step::kSleep) {
      Sleep(lock);
    } else {
      links_quiet_until_ = {};
      FinishTransmit();
      if (!sockets_.empty()) WaitForEvents(now_, nullptr);
    }
    if ((attended_count_ < contexts_.size() || !sockets_.empty()) &&
        now_ - events_checked_ > kEventInterval) {
      WaitForEvents(now_, nullptr);
    }
    if (pause_wanted_.load(std::memory_order_relaxed)) {
      const uint32_t ended = pauses_ended_.load();
      lock.unlock();
      pauses_ended_.wait(ended);
      lock.lock();
    }
  }
  rte_thread_unregister();
}

// Packets come before timers, so that a worker which was off its core does not time out on ACKs
// that are waiting in its ring.
bool Worker::RunBurst() {
  bool worked = PollInbox();
  worked |= PollLinks();
  SettleReceiver();
  PollDoorbells();
  timers_.Advance(now_);
  worked |= RunQps();
  FinishBurst();
  load_.OnTurn(now_, worked);
  return worked;
}

bool Worker::PollLinks() {
  const bool quiet = now_ < links_quiet_until_;
  if (!quiet) links_quiet_until_ = now_ + kQuietTime;
  bool worked = false;
  for (auto& port : ports_) {
    LinkQueue* link = port->link();
    if (link != nullptr && !(quiet && link->is_drained())) worked |= link->Receive();
  }
  return worked;
}

bool Worker::PollDoorbells() {
  bool rung = false;
  for (Context& context : attended_) rung |= context.AnswerDoorbells();
  return rung;
}

// Round robin, for about a burst of packets.
bool Worker::RunQps() {
  if (runnable_.empty()) return false;
  uint32_t fresh = 0;
  uint32_t outstanding = 0;
  for (size_t spent = 0; spent < kBurst && !runnable_.empty();) {
    Qp& qp = runnable_.front();
    runnable_.pop_front();
    const RingReader& requests = qp.requests();
    const uint32_t fetched = requests.fetched();
    const uint32_t used = qp.Run(now_, kQuantum);
    if (used >= kQuantum) Schedule(qp);
    fresh += requests.fetched() - fetched;
    outstanding += std::max(requests.fetched() - fetched, requests.unreleased());
    spent += std::max(used, 1U);
  }
  idle_.OnRequests(fresh, outstanding);
  return true;
}

void Worker::CatchUp(Qp& qp) {
  qp.context().AnswerDoorbells();
  if (qp.ListHook<Context>::is_linked()) RunOutOfTurn(qp);
}

void Worker::CatchUp(Context& context, std::optional<uint32_t> key) {
  context.AnswerDoorbells();
  // Running a QP can change the list.
  std::vector<Qp*> behind;
  for (Qp& qp : context.active_qps()) {
    if (!key || qp.HasRequestUsing(*key)) behind.push_back(&qp);
  }
  uint32_t sent = 0;
  for (size_t i = 0; i < behind.size() && sent < kCatchUpPackets; ++i) {
    sent += RunOutOfTurn(*behind[i]);
  }
}

// Returns how many packets it sent.
uint32_t Worker::RunOutOfTurn(Qp& qp) {
  uint32_t sent = 0;
  for (int turn = 0; turn < kCatchUpTurns; ++turn) {
    qp.ListHook<Qp>::unlink();
    qp.state_machine().JumpQueue(kQuantum);
    const uint32_t used = qp.Run(now_, kQuantum);
    sent += used;
    if (used >= kQuantum) Schedule(qp);
    if (!qp.ListHook<Qp>::is_linked()) break;
  }
  return sent;
}

void Worker::DrainQueues() {
  // More than any ring holds, so that only packets which keep coming are left.
  constexpr int kMostBursts = 64;
  bool worked = true;
  for (int burst = 0; worked && burst < kMostBursts; ++burst) {
    links_quiet_until_ = {};
    worked = PollInbox();
    worked |= PollLinks();
    SettleReceiver();
    FinishBurst();
  }
}

// Packets leave before events do, since an event may hand the core to the application.
void Worker::FinishBurst() {
  for (auto& port : ports_) port->Flush();
  for (size_t worker = 0; worker < outboxes_.size(); ++worker) FlushOutbox(worker);
  while (!to_notify_.empty()) {
    Cq& cq = to_notify_.front();
    to_notify_.pop_front();
    cq.Notify(now_);
  }
  if (std::exchange(control_wanted_, false)) eventfd_write(options_.control_fd, 1);
}

// DPDK's rings use plain loads and stores, which arm64 may move across an atomic one. With this
// fence and the one in Interrupt, either the worker sees the ring's entry or its producer sees the
// worker asleep.
void Worker::AnnounceSleep() {
  asleep_.store(true, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

// Says that it is going to sleep, then looks once more: either it sees what was posted meanwhile,
// or whoever posted it sees that it must be woken.
void Worker::Sleep(std::unique_lock<std::mutex>& lock) {
  for (Context& context : attended_) context.SetAttended(false);
  AnnounceSleep();
  const bool more = PollDoorbells() || !rte_ring_empty(inbox_);
  attended_.clear();
  attended_count_ = 0;

  if (!more) {
    asleep_until_ = timers_.NextExpiry();
    if (FinishTransmit()) asleep_until_ = std::min(asleep_until_, now_ + kTransmitRetry);
    for (auto& port : ports_) {
      if (port->link()) asleep_until_ = std::min(asleep_until_, port->link()->PrepareToSleep());
    }
    load_.OnSleep();
    idle_.OnWaking(IdlePolicy::Step::kSleep, WaitForEvents(asleep_until_, &lock));
  }
  asleep_until_ = {};
  asleep_.store(false, std::memory_order_relaxed);
}

// A sleep that leaves the doorbells off, until a packet comes or very soon.
void Worker::Nap(std::unique_lock<std::mutex>& lock) {
  AnnounceSleep();
  if (rte_ring_empty(inbox_)) WaitForEvents(now_ + kNap, &lock);
  asleep_.store(false, std::memory_order_relaxed);
  idle_.OnWaking(IdlePolicy::Step::kNap, PollDoorbells());
}

// True if a link still has frames that it could not send.
bool Worker::FinishTransmit() {
  bool backlog = false;
  for (auto& port : ports_) backlog |= port->link() != nullptr && port->link()->FinishTransmit();
  return backlog;
}

bool Worker::WaitForEvents(Time until, std::unique_lock<std::mutex>* lock) {
  const bool blocks = until > now_;
  if (blocks) alarm_.RingBy(until, now_);
  std::array<epoll_event, 64> events;
  if (lock != nullptr) lock->unlock();
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), blocks ? -1 : 0);
  if (lock != nullptr) lock->lock();

  events_checked_ = Now();
  // A link with something to say would have ended the wait.
  if (lock != nullptr) links_quiet_until_ = events_checked_ + kQuietTime;
  bool rung = false;
  for (int i = 0; i < count; ++i) {
    const int fd = events[i].data.fd;
    if (const auto context = contexts_.find(fd); context != contexts_.end()) {
      Attend(*context->second);
      idle_.OnDoorbell(context->second->ringing_cpu() == sched_getcpu());
      rung = true;
    } else if (const auto socket = sockets_.find(fd); socket != sockets_.end()) {
      socket->second(events[i].events);
    } else if (fd == alarm_.fd()) {
      alarm_.OnRing();
    } else {
      links_quiet_until_ = {};
    }
  }
  return rung;
}

void Worker::Attend(Context& context) {
  if (context.is_linked()) return;
  context.SetAttended(true);
  attended_.push_back(context);
  ++attended_count_;
}

void Worker::Interrupt() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (asleep_.exchange(false)) eventfd_write(interrupt_fd_.get(), 1);
}

}  // namespace verbsd::datapath
