#include "datapath/queues/event_backlog.h"

namespace verbsd::datapath {

EventBacklog::Entry& EventBacklog::Count(const Record& record) {
  Entry& entry = entries_[record];
  entry.record = record;
  ++entry.count;
  return entry;
}

void EventBacklog::PushBack(const Record& record) {
  Entry& entry = Count(record);
  if (!entry.is_linked()) order_.push_back(entry);
}

void EventBacklog::PushFront(const Record& record) {
  Entry& entry = Count(record);
  entry.unlink();
  order_.push_front(entry);
}

EventBacklog::Record EventBacklog::PopFront() {
  Entry& entry = order_.front();
  const Record record = entry.record;
  order_.pop_front();
  if (--entry.count != 0) {
    order_.push_back(entry);
  } else {
    entries_.erase(record);
  }
  return record;
}

uint32_t EventBacklog::Withdraw(uint64_t object) {
  uint32_t withdrawn = 0;
  auto next = entries_.lower_bound({object, 0});
  for (; next != entries_.end() && next->first.front() == object; next = entries_.erase(next)) {
    withdrawn += next->second.count;
  }
  return withdrawn;
}

}  // namespace verbsd::datapath
