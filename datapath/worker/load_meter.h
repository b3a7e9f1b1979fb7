#pragma once

#include <atomic>
#include <cstdint>

#include "protocol/time.h"

namespace verbsd::datapath {

// Measures a worker's load. Any thread may read it, with no pause, even if the worker is stuck.
class LoadMeter {
 public:
  struct Reading {
    uint64_t turns;   // Iterations of the poll loop, with work or without.
    uint64_t bursts;  // The turns that found work.
    uint64_t sleeps;
    Duration busy;
  };

  // A burst is taken to last until the next turn starts, so measuring costs no look at the clock.
  void OnTurn(Time started, bool worked) {
    if (burst_started_ != kNever) Add(busy_, (started - burst_started_).count());
    burst_started_ = worked ? started : kNever;
    Add(turns_, 1);
    if (worked) Add(bursts_, 1);
  }
  void OnSleep() { Add(sleeps_, 1); }

  Reading Read() const { return {turns_, bursts_, sleeps_, Duration(busy_)}; }

 private:
  // There is one writer, so this needs no locked instruction.
  static void Add(std::atomic<uint64_t>& total, uint64_t amount) {
    total.store(total.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
  }

  Time burst_started_ = kNever;
  std::atomic<uint64_t> turns_ = 0;
  std::atomic<uint64_t> bursts_ = 0;
  std::atomic<uint64_t> sleeps_ = 0;
  std::atomic<uint64_t> busy_ = 0;
};

}  // namespace verbsd::datapath
