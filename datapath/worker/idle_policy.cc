#include "datapath/worker/idle_policy.h"

namespace verbsd::datapath {
namespace {

// These are low enough for a program to post its receives again before it runs out.
constexpr uint32_t kMaxUnserved = 128;
constexpr Duration kMaxUnservedTime = std::chrono::milliseconds(1);

constexpr uint32_t kMaxStays = 255;

}  // namespace

void IdlePolicy::OnBurst(Time now, bool worked, const SharedCore::News& news) {
  if (worked) busy_wait_.OnWork();
  if (std::exchange(napped_, false)) OnNapEnded(news.posted);
  if (news.preempted) OnPreempted(now, news.behind);
  // A send that completes as it is posted is no answer.
  if (news.arrivals != 0 || (news.completions != 0 && !news.preempted)) OnAnswer();
  has_more_ |= news.preempted || news.arrivals != 0 || news.completions != 0;
  if (unserved_ == 0) unserved_since_ = now;
  unserved_ += news.arrivals + news.completions;
}

void IdlePolicy::OnNapEnded(uint32_t posted) {
  pipelining_ = posted > 1;
  if (posted == 0) return;
  // A nap that the program has ended delayed nothing, however little it gathered.
  pipelining_ || !has_more_ ? nap_backoff_.OnSuccess() : nap_backoff_.OnFailure();
}

void IdlePolicy::OnPreempted(Time now, bool behind) {
  unserved_ = 0;
  if (std::exchange(awaits_answer_, true) || behind) {
    stays_left_ = stays_earned_ = 0;
    pipelining_ = nap_backoff_.ShouldAttempt();
  } else if (stays_left_ > 0) {
    --stays_left_;
    stay_until_ = now + kSpin;
  }
}

void IdlePolicy::OnAnswer() {
  const bool stayed = std::exchange(stay_until_, kNever) != kNever;
  if (!std::exchange(awaits_answer_, false) || stayed || pipelining_) return;
  stays_left_ = stays_earned_;
  stays_earned_ = std::min(2 * stays_earned_ + 1, kMaxStays);
}

IdlePolicy::Step IdlePolicy::OnIdle(Time now, bool claimed) {
  if (!options_.may_sleep) return Step::kSpin;
  if (stay_until_ != kNever) {
    if (options_.may_spin && now < stay_until_) return Step::kSpin;
    stay_until_ = kNever;
    stays_left_ = stays_earned_ = 0;
  }
  if (claimed) {
    napped_ = pipelining_ && has_more_;
    return napped_ ? Step::kNap : Step::kSleep;
  }
  return options_.may_spin && busy_wait_.ShouldSpin(now) ? Step::kSpin : Step::kSleep;
}

bool IdlePolicy::MustGiveWay(Time now) const {
  return options_.may_sleep && unserved_ != 0 &&
         (unserved_ >= kMaxUnserved || now - unserved_since_ > kMaxUnservedTime);
}

}  // namespace verbsd::datapath
