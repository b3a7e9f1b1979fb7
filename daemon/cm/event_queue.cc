#include "daemon/cm/event_queue.h"

#include "daemon/cm/id.h"

namespace verbsd::daemon {

// An event carries its owner's number, unless it announces something new that the owner has.
void CmEventQueue::Push(const Entry& entry) {
  const Serial serial = next_serial_++;
  entries_.emplace_hint(entries_.end(), serial, entry);
  index_.emplace(OwnedBy(entry.owner->number()), serial);
  if (entry.event.id != entry.owner->number()) index_.emplace(Announcing(entry.event.id), serial);
}

CmEventQueue::Entries CmEventQueue::Take(const Key& key) {
  Entries taken;
  for (;;) {
    const auto oldest = index_.lower_bound({key, 0});
    if (oldest == index_.end() || oldest->first != key) return taken;
    taken.push_back(Remove(oldest->second));
  }
}

CmEventQueue::Entry CmEventQueue::Remove(Serial serial) {
  const Entry entry = entries_.extract(serial).mapped();
  index_.erase({OwnedBy(entry.owner->number()), serial});
  index_.erase({Announcing(entry.event.id), serial});
  return entry;
}

}  // namespace verbsd::daemon
