#include "daemon/watchdog.h"

#include <sys/epoll.h>
#include <systemd/sd-daemon.h>

#include <condition_variable>

#include "datapath/log.h"

namespace verbsd::daemon {
namespace {

constexpr unsigned kChecksPerTimeout = 8;
// One miss means little: a worker that was about to sleep does not hear the call.
constexpr unsigned kMissesToReport = kChecksPerTimeout / 2;

}  // namespace

Watchdog::Watchdog(EventLoop& loop, const datapath::Worker::Team& workers)
    : workers_(workers), rung_(loop, bell_.get(), EPOLLIN | EPOLLET, [this] { ++control_turns_; }) {
  uint64_t timeout_us = 0;
  if (sd_watchdog_enabled(0, &timeout_us) <= 0) return;
  const Duration period = std::chrono::microseconds(timeout_us) / kChecksPerTimeout;
  thread_ = std::jthread([this, period](const std::stop_token& stop) { Run(stop, period); });
}

std::vector<uint64_t> Watchdog::Turns() const {
  std::vector<uint64_t> turns;
  turns.reserve(workers_.size() + 1);
  for (const auto& worker : workers_) turns.push_back(worker->load().Read().turns);
  turns.push_back(control_turns_);
  return turns;
}

void Watchdog::Run(const std::stop_token& stop, Duration period) {
  pthread_setname_np(pthread_self(), "verbsd-watchdog");
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  for (unsigned misses = 0; !stop.stop_requested();) {
    const std::vector<uint64_t> before = Turns();
    for (const auto& worker : workers_) worker->Interrupt();
    eventfd_write(bell_.get(), 1);
    sleep.wait_for(lock, stop, period, [] { return false; });

    const size_t stuck =
        std::ranges::mismatch(before, Turns(), std::not_equal_to()).in1 - before.begin();
    if (stuck == before.size()) {
      misses = 0;
      sd_notify(0, "WATCHDOG=1");
    } else if (++misses == kMissesToReport) {
      Log(Severity::kError,
          stuck < workers_.size() ? absl::StrCat("worker ", stuck) : "the control thread",
          " is stuck: unless it moves, the watchdog will end the daemon");
    }
  }
}

}  // namespace verbsd::daemon
