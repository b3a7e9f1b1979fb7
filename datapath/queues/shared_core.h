#pragma once

#include <cstdint>
#include <utility>

#include "datapath/queues/context.h"

namespace verbsd::datapath {

// Tracks the programs that share their worker's core. While the worker runs they cannot, so it must
// know which of them have a reason to: those that it has preempted or given something, and that
// have not said since that they are only waiting.
class SharedCore {
 public:
  // What happened to those programs in one burst.
  struct News {
    bool preempted = false;    // A program's post woke the worker.
    bool behind = false;       // That program had awaited completions left to poll.
    uint32_t posted = 0;       // The send WRs that the worker saw for the first time.
    uint32_t completions = 0;  // Send completions.
    uint32_t arrivals = 0;     // Receive completions, and WRITEs that a program may be polling for.
  };

  void SetCpu(int cpu) { cpu_ = cpu; }
  News TakeNews() { return std::exchange(news_, {}); }

  void OnWokenByPost(Context& context) {
    if (!Tell(context)) return;
    news_.preempted = true;
    news_.behind = context.IsBehind();
  }
  void OnPosted(const Context& context, uint32_t count) {
    if (context.program_cpu() == cpu_) news_.posted += count;
  }
  void OnCompletion(Context& context, bool of_receive) {
    (of_receive ? news_.arrivals : news_.completions) += Tell(context);
  }
  void OnWritten(Context& context) { news_.arrivals += Tell(context); }

  // Returns a program that has a reason to run, or null.
  Context* FindClaimant() {
    claimants_.remove_if(
        [this](const Context& each) { return each.is_waiting() || each.program_cpu() != cpu_; });
    return claimants_.empty() ? nullptr : &claimants_.front();
  }
  void ForgetClaimants() { claimants_.clear(); }

 private:
  // Returns whether the program is on this core.
  bool Tell(Context& context) {
    if (context.program_cpu() != cpu_) return false;
    context.PublishNews();
    if (!context.ListHook<SharedCore>::is_linked()) claimants_.push_back(context);
    return true;
  }

  int cpu_ = 0;
  News news_;
  List<Context, SharedCore> claimants_;
};

}  // namespace verbsd::datapath
