#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "datapath/os/list.h"

namespace verbsd::datapath {

// The events that wait for room in a pipe. Equal records share one entry and a count, so a program
// that never reads costs memory for each of its objects and not for each event. Entries are taken
// round robin, which keeps the order of events that alternate, such as a port going down and up.
class EventBacklog {
 public:
  // The first word is the address of the application's object.
  using Record = std::array<uint64_t, 2>;

  bool empty() const { return order_.empty(); }

  void PushBack(const Record& record);
  // This is for a record that is older than all that are here.
  void PushFront(const Record& record);
  Record PopFront();
  // Removes an object's records, and returns how many there were.
  uint32_t Withdraw(uint64_t object);

 private:
  struct Entry : ListHook<Entry> {
    Record record{};
    uint32_t count = 0;
  };

  Entry& Count(const Record& record);

  List<Entry> order_;
  std::map<Record, Entry> entries_;  // One object's entries are adjacent.
};

}  // namespace verbsd::datapath
