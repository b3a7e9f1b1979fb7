#include "datapath/fault/fault.h"

namespace verbsd::datapath {

std::optional<Time> Fault::Throttle(Time now, verbs::Direction direction, size_t size,
                                    Duration patience) {
  const std::chrono::duration<double> length(8.0 * static_cast<double>(size) /
                                             spec_.bits_per_second);
  const std::lock_guard lock(mutex_);
  Time& free_at = link_free_at_[static_cast<size_t>(direction)];
  if (free_at - now > patience) return std::nullopt;
  return free_at = std::max(free_at, now) + std::chrono::ceil<Duration>(length);
}

bool Fault::TryHold(size_t bytes) {
  if (held_bytes_.fetch_add(bytes) + bytes <= kMaxHeldBytes) return true;
  Unhold(bytes);
  return false;
}

void Fault::AddSender(uint64_t end) {
  const std::lock_guard lock(mutex_);
  senders_.insert(end);
}

void Fault::RemoveSender(uint64_t end) {
  const std::lock_guard lock(mutex_);
  senders_.erase(end);
}

bool Fault::HasSender(uint64_t end) const {
  const std::lock_guard lock(mutex_);
  return senders_.contains(end);
}

}  // namespace verbsd::datapath
