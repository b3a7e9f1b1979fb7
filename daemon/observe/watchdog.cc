#include "daemon/observe/watchdog.h"

#include <sys/epoll.h>
#include <systemd/sd-daemon.h>

#include <condition_variable>

#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

constexpr unsigned kChecksPerTimeout = 8;
// One miss means little: a worker that was about to sleep does not hear the call.
constexpr unsigned kMissesToReport = kChecksPerTimeout / 2;

}  // namespace

Watchdog::Watchdog(EventLoop& loop, datapath::Workers& workers)
    : workers_(workers), rung_(loop, bell_.get(), EPOLLIN | EPOLLET, [this] { ++answers_; }) {
  uint64_t timeout_us = 0;
  if (sd_watchdog_enabled(0, &timeout_us) <= 0) return;
  const Duration period = std::chrono::microseconds(timeout_us) / kChecksPerTimeout;
  thread_ = std::jthread([this, period](const std::stop_token& stop) { Run(stop, period); });
}

std::vector<uint64_t> Watchdog::Turns() const {
  std::vector<uint64_t> turns;
  turns.reserve(workers_.size() + 1);
  for (const auto& worker : workers_) turns.push_back(worker.load().Read().turns);
  turns.push_back(answers_);
  return turns;
}

void Watchdog::Run(const std::stop_token& stop, Duration period) {
  pthread_setname_np(pthread_self(), "verbsd-watchdog");
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  std::vector<unsigned> misses(workers_.size() + 1);
  while (!stop.stop_requested()) {
    const std::vector<uint64_t> before = Turns();
    for (datapath::Worker& worker : workers_) worker.Wake();
    eventfd_write(bell_.get(), 1);
    sleep.wait_for(lock, stop, period, [] { return false; });

    const std::vector<uint64_t> after = Turns();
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
