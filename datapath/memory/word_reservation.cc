#include "datapath/memory/word_reservation.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <vector>

#include "datapath/os/posix.h"

namespace verbsd::datapath {

struct WordReservation::Slot {
  struct LateStore {
    uid_t user;
    uint64_t value;
    std::weak_ptr<BlockingCall> call;
  };

  std::atomic<bool> reserved = false;
  std::vector<LateStore> late_stores;
};

WordReservation::WordReservation(uint64_t address) {
  // This is many times as long as an atomic takes.
  constexpr Duration kLongestWait = std::chrono::microseconds(100);
  static std::array<Slot, 4096 / sizeof(uint64_t)> slots;
  Slot& slot = slots[address / sizeof(uint64_t) % slots.size()];
  for (Time deadline = kNever; slot.reserved.exchange(true, std::memory_order_acquire);) {
    deadline = std::min(deadline, Now() + kLongestWait);
    if (Now() > deadline) return;
    std::this_thread::yield();
  }
  slot_ = &slot;
  // A store that ends after this may also end after the load, so it stays in the list until then.
  std::erase_if(slot.late_stores, [](const Slot::LateStore& store) {
    const std::shared_ptr<BlockingCall> call = store.call.lock();
    return call == nullptr || !call->is_running();
  });
}

WordReservation::~WordReservation() {
  if (slot_ != nullptr) slot_->reserved.store(false, std::memory_order_release);
}

void WordReservation::AddLateStore(uid_t user, uint64_t value, std::weak_ptr<BlockingCall> call) {
  slot_->late_stores.push_back({user, value, std::move(call)});
}

bool WordReservation::MayAwaitLateStore(uid_t user, uint64_t value) const {
  return std::ranges::any_of(slot_->late_stores, [&](const Slot::LateStore& store) {
    return store.user == user && store.value == value;
  });
}

}  // namespace verbsd::datapath
