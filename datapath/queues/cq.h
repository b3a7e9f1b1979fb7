#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "datapath/os/timer_wheel.h"
#include "datapath/queues/context.h"
#include "datapath/queues/event_pipe.h"
#include "protocol/verbs/moderation.h"
#include "protocol/verbs/queues.h"
#include "verbs_shim/abi/rings.h"

namespace verbsd::datapath {

// A completion queue: its ring, and the events that tell a sleeping application to poll it.
class Cq final : public verbs::CompletionQueue,
                 public Timer,
                 public ListHook<Cq>,
                 public ListHook<Awaited>,
                 public ListHook<Held> {
 public:
  // `channel` may be null.
  Cq(Context& context, uint64_t user_handle, uint32_t entries, std::shared_ptr<EventPipe> channel,
     bool adaptive_moderation);

  bool Push(const ibv_wc& completion, bool solicited) override;

  // Raises IBV_EVENT_CQ_ERR, and takes no more completions. Returns false if it had failed already.
  bool Fail();

  // Shows the completions that were pushed during a stall, as errors if their data may be missing.
  void ShowHeld(bool lost_writes);

  // Sends a completion event if the CQ is armed and moderation allows. It follows a burst's pushes.
  void Notify(Time now);
  void OnExpiry(Time now) override;

  // Moves unpolled completions to a new ring. Refuses if they would not fit.
  void Resize(uint32_t entries);
  // Sets fixed moderation, which replaces adaptive moderation if that was on.
  void Moderate(const verbs::Moderation& moderation);
  void EnableTimestamps() { has_timestamps_ = true; }

  // Withdraws the unread completion events, and returns how many the application has read.
  uint32_t RetireCompletionEvents();

  // Programs may leave a send completion unpolled, but they await a receive or an event.
  bool HasAwaitedCompletions() { return produced_ - awaited_end_ < Unpolled(); }

  // Returns whether the program has yet to poll a successful completion of that QP.
  bool HasSuccessOf(wire::QpNumber qp);

  bool has_channel() const { return channel_ != nullptr; }
  bool is_adaptive() const { return adaptive_.has_value(); }
  const abi::RingLayout& layout() const { return layout_; }
  const Arena::Block& block() const { return *block_; }
  const EventSource& async_events() const { return async_events_; }

 private:
  uint32_t Unpolled();
  void Show(uint32_t completions, bool awaited, bool solicited);
  void MarkAwaited();
  void SendEvent(Time now);

  Context& context_;
  abi::RingLayout layout_;
  std::unique_ptr<Arena::Block> block_;
  abi::RingView ring_;
  uint32_t produced_ = 0;
  uint32_t consumed_ = 0;     // The application's consumer index, as last read.
  uint32_t awaited_end_ = 0;  // The index that follows the last awaited completion.
  uint32_t held_ = 0;         // The application has not been shown the last so many.
  bool held_solicited_ = false;
  bool failed_ = false;
  bool has_timestamps_ = false;
  EventSource async_events_;

  std::shared_ptr<EventPipe> channel_;
  uint32_t completion_events_ = 0;
  uint32_t new_completions_ = 0;  // Completions since Notify.
  bool new_solicited_ = false;
  uint32_t deferred_ = 0;  // Completions whose event moderation is holding back.
  Time defer_until_ = kNever;
  verbs::Moderation moderation_;
  std::optional<verbs::AdaptiveModeration> adaptive_;
};

}  // namespace verbsd::datapath
