#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "protocol/time.h"

namespace verbsd::roce {

// Counts the hosts that are sending to a port, which divides its grants among them. Any worker may
// call any method. Two that race at the start of an epoch may miscount by a host, for that epoch.
class Census {
 public:
  // The last epoch in which a host was counted.
  using Mark = std::atomic<int64_t>;

  void OnDataFrom(Time now, Mark& host) {
    const int64_t epoch = now.time_since_epoch() / kEpoch;
    if (host.load(std::memory_order_relaxed) >= epoch || host.exchange(epoch) >= epoch) return;
    Advance(epoch);
    ++current_;
  }

  // Returns how many hosts sent data in this epoch or the previous one, and at least 1.
  uint32_t Senders(Time now) {
    Advance(now.time_since_epoch() / kEpoch);
    return std::max({current_.load(), previous_.load(), 1U});
  }

 private:
  static constexpr Duration kEpoch{1 << 23};

  void Advance(int64_t epoch) {
    int64_t last = epoch_;
    if (last >= epoch || !epoch_.compare_exchange_strong(last, epoch)) return;
    const uint32_t counted = current_.exchange(0);
    previous_ = epoch == last + 1 ? counted : 0;
  }

  std::atomic<int64_t> epoch_ = 0;
  std::atomic<uint32_t> current_ = 0;
  std::atomic<uint32_t> previous_ = 0;
};

}  // namespace verbsd::roce
