#include "datapath/queues/cq.h"

#include <rdma/ib_user_verbs.h>

#include "datapath/queues/scheduler.h"
#include "protocol/failure.h"

namespace verbsd::datapath {
namespace {

// The ring has one more slot than was asked for, as on rxe and mlx5. Programs rely on that slack.
abi::RingLayout LayOut(uint32_t entries) {
  return LayOutRing(entries + 1, sizeof(abi::CompletionEntry));
}

uint64_t OffsetInArena(const Arena::Block& block, const abi::RingView& ring, uint32_t index) {
  return block.offset() + (ring.At<uint8_t>(index) - block.data());
}

}  // namespace

Cq::Cq(Context& context, uint64_t user_handle, uint32_t entries, std::shared_ptr<EventPipe> channel,
       bool adaptive_moderation)
    : context_(context),
      layout_(LayOut(entries)),
      block_(std::make_unique<Arena::Block>(context.arena(), layout_.size())),
      ring_(block_->data(), layout_),
      async_events_{user_handle},
      channel_(std::move(channel)) {
  if (adaptive_moderation) adaptive_.emplace();
}

uint32_t Cq::Unpolled() {
  consumed_ = ring_.header().consumer.load(std::memory_order_acquire);
  return produced_ - consumed_;
}

// So that the pause stays short, a long backlog is taken to have one.
bool Cq::HasSuccessOf(wire::QpNumber qp) {
  constexpr uint32_t kMaxExamined = 4096;
  if (Unpolled() > kMaxExamined) return true;
  for (uint32_t index = consumed_; index != produced_; ++index) {
    const abi::CompletionEntry& entry = *ring_.At<abi::CompletionEntry>(index);
    if (entry.qp_num == ToInteger(qp) && entry.status == IBV_WC_SUCCESS) return true;
  }
  return false;
}

bool Cq::Push(const ibv_wc& completion, bool solicited) {
  if (failed_) return false;
  const uint32_t capacity = ring_.slots() - 1;
  if (produced_ - consumed_ >= capacity && Unpolled() >= capacity) {
    context_.Count(DeviceCounter::kCqOverruns);
    Fail();
    context_.incidents().File(
        {.kind = Incident::Kind::kQp,
         .cause = Cause::kCqOverflow,
         .process = context_.client(),
         .finding = absl::StrCat("a CQ of ", capacity, " entries overflowed")});
    return false;
  }
  context_.capture().OnQp(context_.SubjectOf(wire::QpNumber{completion.qp_num}),
                          Capture::Kind::kCompletion, AsBytes(completion));
  abi::CompletionEntry& entry = *ring_.At<abi::CompletionEntry>(produced_);
  static_cast<ibv_wc&>(entry) = completion;
  if (has_timestamps_) [[unlikely]] {
    entry.device_time = abi::NanosecondsOn(abi::kDeviceClock);
    entry.wall_time = abi::NanosecondsOn(CLOCK_REALTIME);
  }
  context_.memory().payloads().Publish(OffsetInArena(*block_, ring_, produced_));
  ++produced_;
  if (context_.is_stalled() || held_ != 0) {
    if (held_++ == 0) context_.held_cqs().push_back(*this);
    held_solicited_ |= solicited;
  } else {
    Show(1, completion.opcode & IBV_WC_RECV, solicited);
  }
  return true;
}

bool Cq::Fail() {
  if (std::exchange(failed_, true)) return false;
  context_.RaiseAsyncEvent(async_events_, IBV_EVENT_CQ_ERR);
  return true;
}

void Cq::ShowHeld(bool lost_writes) {
  for (uint32_t index = produced_ - held_; lost_writes && index != produced_; ++index) {
    abi::CompletionEntry& entry = *ring_.At<abi::CompletionEntry>(index);
    if (entry.status == IBV_WC_SUCCESS) entry.status = IBV_WC_LOC_PROT_ERR;
  }
  const bool solicited = std::exchange(held_solicited_, false) || lost_writes;
  Show(std::exchange(held_, 0), /*awaited=*/true, solicited);
}

void Cq::Show(uint32_t completions, bool awaited, bool solicited) {
  ring_.header().producer.store(produced_, std::memory_order_release);
  context_.scheduler().shared_core().OnCompletion(context_, awaited);
  if (awaited) MarkAwaited();

  if (channel_) {
    new_completions_ += completions;
    new_solicited_ |= solicited;
    context_.scheduler().NotifyAfterBurst(*this);
  }
}

void Cq::MarkAwaited() {
  awaited_end_ = produced_;
  if (!ListHook<Awaited>::is_linked()) context_.awaited_cqs().push_back(*this);
}

void Cq::Notify(Time now) {
  const uint32_t completions = std::exchange(new_completions_, 0);
  const bool solicited = std::exchange(new_solicited_, false);
  // Either the application sees these completions after arming, or this sees it armed.
  const uint32_t armed = ring_.header().notify.fetch_or(0);
  const bool wanted = armed == abi::kArmedForAny || (armed == abi::kArmedForSolicited && solicited);
  if (!wanted) return;

  const verbs::Moderation limit = adaptive_ ? adaptive_->current() : moderation_;
  if (deferred_ == 0) defer_until_ = now + limit.period;
  deferred_ += completions;
  if (now >= defer_until_ || (limit.count != 0 && deferred_ >= limit.count)) return SendEvent(now);
  context_.loop().timers().ArmBy(*this, defer_until_);
}

void Cq::OnExpiry(Time now) {
  if (deferred_ == 0) return;
  if (now >= defer_until_) return SendEvent(now);
  context_.loop().timers().ArmBy(*this, defer_until_);
}

void Cq::SendEvent(Time now) {
  const uint32_t completions = std::exchange(deferred_, 0);
  ring_.header().notify.store(abi::kDisarmed);
  MarkAwaited();
  if (adaptive_) adaptive_->OnEvent(now, completions);
  if (channel_->Post(AsBytes(ib_uverbs_comp_event_desc{async_events_.user_handle}))) {
    ++completion_events_;
    context_.Count(DeviceCounter::kCompletionEvents);
  } else {
    context_.Count(DeviceCounter::kLostEvents);
  }
}

void Cq::Resize(uint32_t entries) {
  const uint32_t unpolled = Unpolled();
  if (unpolled > entries || unpolled >= ring_.slots()) {
    Refuse(EINVAL, "the CQ holds more completions than that");
  }
  const abi::RingLayout layout = LayOut(entries);
  auto block = std::make_unique<Arena::Block>(context_.arena(), layout.size());
  const abi::RingView ring(block->data(), layout);
  for (uint32_t i = 0; i < unpolled; ++i) {
    *ring.At<abi::CompletionEntry>(i) = *ring_.At<abi::CompletionEntry>(consumed_ + i);
  }
  ring.header().producer.store(unpolled);
  ring.header().notify.store(ring_.header().notify.load());

  context_.memory().payloads().MoveCompletions([&](uint64_t offset) {
    const uint64_t slot = (offset - OffsetInArena(*block_, ring_, 0)) / ring_.stride();
    if (slot >= ring_.slots()) return offset;  // It is another CQ's.
    const auto index = static_cast<uint32_t>((slot - consumed_) % ring_.slots());
    return index < unpolled ? OffsetInArena(*block, ring, index) : abi::PayloadRing::kNoCompletion;
  });
  layout_ = layout;
  block_ = std::move(block);
  ring_ = ring;
  produced_ = awaited_end_ = unpolled;
  consumed_ = 0;
}

void Cq::Moderate(const verbs::Moderation& moderation) {
  adaptive_.reset();
  moderation_ = moderation;
}

uint32_t Cq::RetireCompletionEvents() {
  if (completion_events_ != 0) completion_events_ -= channel_->Withdraw(async_events_.user_handle);
  return completion_events_;
}

}  // namespace verbsd::datapath
