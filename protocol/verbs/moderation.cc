#include "protocol/verbs/moderation.h"

#include <algorithm>
#include <array>

namespace verbsd::verbs {
namespace {

using namespace std::chrono_literals;

// The periods are longer than a NIC's, because one packet takes microseconds here.
constexpr std::array<Moderation, 7> kProfiles{
    {{1, 0us}, {2, 16us}, {4, 32us}, {8, 64us}, {16, 64us}, {16, 128us}, {32, 256us}}};
constexpr uint32_t kEventsPerSample = 64;

// Returns 1 for a rise of over 10%, -1 for such a fall, and otherwise 0.
int Trend(double before, double after) {
  if (after > before * 1.1) return 1;
  return after < before * 0.9 ? -1 : 0;
}

}  // namespace

Moderation AdaptiveModeration::current() const { return kProfiles[static_cast<size_t>(level_)]; }

void AdaptiveModeration::OnEvent(Time now, uint64_t completions) {
  if (events_++ == 0) {
    started_ = now;
    return;
  }
  completions_ += completions;
  if (events_ <= kEventsPerSample) return;
  const auto total = static_cast<double>(completions_);
  Adjust({total / static_cast<double>((now - started_).count() + 1), total / kEventsPerSample});
  events_ = 0;
  completions_ = 0;
}

void AdaptiveModeration::Adjust(const Sample& sample) {
  int trend = Trend(previous_.rate, sample.rate);
  if (trend == 0) trend = Trend(previous_.per_event, sample.per_event);
  previous_ = sample;

  // If events carry at most half their count, moderation is only adding delay.
  if (sample.per_event <= current().count / 2.0) {
    level_ = 0;
    direction_ = 1;
    return;
  }
  if (trend < 0) direction_ = -direction_;
  if (trend == 0) return;
  const int top = static_cast<int>(kProfiles.size()) - 1;
  level_ = std::clamp(level_ + direction_, 0, top);
  if (level_ == 0) direction_ = 1;
}

}  // namespace verbsd::verbs
