#pragma once

#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <list>
#include <map>
#include <utility>

#include <absl/container/btree_set.h>

namespace verbsd::daemon {

class CmId;

// The unread events of one channel, oldest first. They are indexed, so that taking out those of one
// id costs the same however many others wait.
class CmEventQueue {
 public:
  struct Entry {
    CmId* owner;
    rdma_ucm_event_resp event;
  };
  using Entries = std::list<Entry>;

  enum class Role : uint8_t { kOwner, kAnnounced };
  using Key = std::pair<Role, uint32_t>;
  // Selects the events that count against the id with this number.
  static Key OwnedBy(uint32_t number) { return {Role::kOwner, number}; }
  // Selects the CONNECT_REQUEST of a new id, or the MULTICAST_JOIN of a membership.
  static Key Announcing(uint32_t number) { return {Role::kAnnounced, number}; }

  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }

  void Push(const Entry& entry);
  Entry Pop() { return Remove(entries_.begin()->first); }
  // Removes the events that the key selects, and returns them in their order.
  Entries Take(const Key& key);

 private:
  using Serial = uint64_t;

  Entry Remove(Serial serial);

  Serial next_serial_ = 0;
  std::map<Serial, Entry> entries_;
  absl::btree_set<std::pair<Key, Serial>> index_;
};

}  // namespace verbsd::daemon
