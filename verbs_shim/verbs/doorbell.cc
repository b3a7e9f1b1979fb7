#include "verbs_shim/verbs/doorbell.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>

#include <ctime>

namespace verbsd::shim {
namespace {

// The count is prime, so that a thread which polls several devices in turn checks each of them.
constexpr uint32_t kPollsPerCheck = 17;
// A thread that takes longer than this for so many polls does other work between them.
constexpr int64_t kTightLoopNs = 10'000;

int64_t NowNs() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void EndNap(const std::atomic<uint32_t>* worker) {
  const int saved_errno = errno;
  RawSyscall(SYS_futex, reinterpret_cast<long>(worker), FUTEX_WAKE, 1);
  errno = saved_errno;
}

}  // namespace

void Doorbell::PublishCpu() {
  std::atomic<int32_t>& published = shared().program_cpu;
  const int cpu = sched_getcpu();
  if (published.load(std::memory_order_relaxed) != cpu) published.store(cpu);
}

void Doorbell::NoteNap() {
  if (shared().worker.load() == abi::kNapping) idleness_.napping = &shared().worker;
}

void Doorbell::OnArmed() {
  PublishCpu();
  NoteNap();
}

void Doorbell::OnSleeping() {
  if (idleness_.napping == nullptr) return;
  idleness_.has_event_loop = true;
  EndNap(std::exchange(idleness_.napping, nullptr));
}

void Doorbell::OnReading(int fd) {
  if (idleness_.napping == nullptr || idleness_.has_event_loop) return;
  pollfd readable{.fd = fd, .events = POLLIN};
  if (poll(&readable, 1, 0) == 0) EndNap(std::exchange(idleness_.napping, nullptr));
}

void Doorbell::Ring(uint32_t qp_handle) {
  PublishCpu();
  NoteNap();
  const uint32_t word = qp_handle / 64;
  shared().rung[word].fetch_or(uint64_t{1} << qp_handle % 64);
  shared().summary[word / 64].fetch_or(uint64_t{1} << word % 64);
  for (uint32_t state = shared().worker.load(); state == abi::kAsleep || state == abi::kDozing;) {
    if (shared().worker.compare_exchange_weak(state, abi::kPolling)) return WriteEventfd();
  }
}

// The yield is for the others that may need this core: a peer, or a worker that cannot preempt.
void Doorbell::OnEmptyPoll() {
  if (++idleness_.empty_polls % kPollsPerCheck != 0) return;
  PublishCpu();
  const int64_t now = NowNs();
  const bool tight = now - std::exchange(idleness_.checked_at_ns, now) < kTightLoopNs;
  const uint32_t news = shared().news.load();
  // The polls since the last check prove nothing if there has been news meanwhile.
  const bool no_news = news_seen_.load(std::memory_order_relaxed) == news;
  if (!no_news) news_seen_.store(news, std::memory_order_relaxed);
  if (tight && no_news && shared().waits_after.load(std::memory_order_relaxed) != news) {
    shared().waits_after.store(news);
    if (TryHandOverCore()) return;
  }
  if (idleness_.empty_polls % (4 * kPollsPerCheck) == 0) sched_yield();
}

bool Doorbell::TryHandOverCore() {
  uint32_t state = shared().worker.load();
  if ((state != abi::kDozing && state != abi::kNapping) ||
      !shared().worker.compare_exchange_strong(state, abi::kPolling)) {
    return false;
  }
  idleness_.napping = nullptr;
  state == abi::kDozing ? WriteEventfd() : EndNap(&shared().worker);
  return true;
}

void Doorbell::WriteEventfd() const {
  const uint64_t one = 1;
  RawSyscall(SYS_write, eventfd_.get(), reinterpret_cast<long>(&one), sizeof one);
}

}  // namespace verbsd::shim
