#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>

#include "datapath/os/thread_pool.h"

namespace verbsd::datapath {

// Keeps other atomics off a word between a load and its store. IBV_ATOMIC_HCA needs that, because
// two contexts can reach one word. They may know it by two addresses, so all that identifies it is
// its offset in its page.
//
// It is not a lock. A worker that does not get it almost at once goes on to other clients, and one
// whose access stalls gives it up.
class WordReservation {
 public:
  explicit WordReservation(uint64_t address);
  WordReservation(WordReservation&&) = delete;
  ~WordReservation();

  // The other methods need this to be true.
  explicit operator bool() const { return slot_ != nullptr; }

  // Records a store that has stalled, and will replace `value` when its call ends.
  void AddLateStore(uid_t user, uint64_t value, std::weak_ptr<BlockingCall> call);
  // Returns whether a word that has just been loaded may be one that awaits such a store. Only the
  // same user's count, or anyone could hold up the atomics of all by guessing a value.
  bool MayAwaitLateStore(uid_t user, uint64_t value) const;

 private:
  struct Slot;

  Slot* slot_ = nullptr;
};

}  // namespace verbsd::datapath
