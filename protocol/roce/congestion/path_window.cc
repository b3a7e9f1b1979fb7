#include "protocol/roce/congestion/path_window.h"

#include <algorithm>

#include "protocol/assert.h"

namespace verbsd::roce {

PathWindow::Share::~Share() {
  unlink();
  Hold(0);
  EndTurn();
}

uint32_t PathWindow::Share::Request() {
  if (window_->waiting_.empty() && window_->free_ > 0) {
    return granted_ + static_cast<uint32_t>(window_->free_);
  }
  if (granted_ > 0) return granted_;
  if (!is_linked()) window_->waiting_.push_back(*this);
  return 0;
}

void PathWindow::Share::BypassSharedWindow(uint32_t packets) {
  window_->free_ -= packets;
  granted_ += packets;
}

void PathWindow::Share::Hold(uint32_t packets) {
  const uint32_t from_grant = packets > held_ ? std::min(packets - held_, granted_) : 0;
  granted_ -= from_grant;
  window_->free_ += int64_t{held_} + from_grant - packets;
  held_ = packets;
  window_->GrantTurns();
}

void PathWindow::Share::EndTurn() {
  window_->free_ += std::exchange(granted_, 0);
  window_->GrantTurns();
}

PathWindow::~PathWindow() { VERBSD_ASSERT(free_ == capacity_ && waiting_.empty()); }

void PathWindow::Resize(uint32_t capacity) {
  free_ += int64_t{capacity} - std::exchange(capacity_, capacity);
  GrantTurns();
}

void PathWindow::GrantTurns() {
  VERBSD_ASSERT(capacity_ > 0 && free_ <= capacity_);
  if (waiting_.empty()) return;
  const uint32_t turn = std::min(kGrant, capacity_);
  while (free_ >= turn && !waiting_.empty()) {
    Share& next = waiting_.front();
    waiting_.pop_front();
    free_ -= turn;
    next.granted_ += turn;
    next.owner_.Wake();
  }
}

}  // namespace verbsd::roce
