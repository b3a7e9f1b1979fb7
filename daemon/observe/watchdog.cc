#include "daemon/observe/watchdog.h"

#include <systemd/sd-daemon.h>

#include <condition_variable>

#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

constexpr unsigned kChecksPerTimeout = 8;
// One miss means little, since a worker that was about to sleep can miss the wake-up.
constexpr unsigned kMissesToReport = kChecksPerTimeout / 2;

}  // namespace

Watchdog::Watchdog(EventLoop& loop, datapath::Workers& workers)
    : workers_(workers),
      wake_watch_(loop, wake_fd_.get(), EPOLLIN | EPOLLET, [this] { ++wakeups_; }) {
  uint64_t timeout_us = 0;
  if (sd_watchdog_enabled(0, &timeout_us) <= 0) return;
  const Duration period = std::chrono::microseconds(timeout_us) / kChecksPerTimeout;
  thread_ = std::jthread([this, period](const std::stop_token& stop) { Run(stop, period); });
}

std::vector<uint64_t> Watchdog::LoopCounts() const {
  std::vector<uint64_t> turns;
  turns.reserve(workers_.size() + 1);
  for (const auto& worker : workers_) turns.push_back(worker.load().Read().turns);
  turns.push_back(wakeups_);
  return turns;
}

void Watchdog::Run(const std::stop_token& stop, Duration period) {
  pthread_setname_np(pthread_self(), "verbsd-watchdog");
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  std::vector<unsigned> misses(workers_.size() + 1);
  while (!stop.stop_requested()) {
    const std::vector<uint64_t> before = LoopCounts();
    for (datapath::Worker& worker : workers_) worker.Wake();
    eventfd_write(wake_fd_.get(), 1);
    sleep.wait_for(lock, stop, period, [] { return false; });

    const std::vector<uint64_t> after = LoopCounts();
    for (size_t thread = 0; thread < misses.size(); ++thread) {
      misses[thread] = after[thread] == before[thread] ? misses[thread] + 1 : 0;
      if (misses[thread] != kMissesToReport) continue;
      Log(Severity::kError,
          thread < workers_.size() ? absl::StrCat("worker ", thread) : "the control thread",
          " is stuck: unless it moves, the watchdog will end the daemon");
    }
    if (std::ranges::max(misses) == 0) sd_notify(0, "WATCHDOG=1");
  }
}

}  // namespace verbsd::daemon
