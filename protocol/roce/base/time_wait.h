#pragma once

#include <deque>

#include <absl/container/flat_hash_map.h>

#include "protocol/roce/base/port.h"
#include "protocol/time.h"
#include "protocol/wire/identifiers.h"
#include "protocol/wire/packet.h"

namespace verbsd::roce {

// Remembers destroyed RC QPs, so that a QP number is not reused while old packets may be in flight.
// Departure from IBTA 9.6: their duplicate requests are acknowledged, not dropped. Programs exit on
// their last receive, and if that ACK were lost, a delivered message would fail at the peer.
class TimeWait {
 public:
  static constexpr Duration kPeriod = std::chrono::seconds(10);
  static constexpr size_t kCapacity = 4096;

  struct Entry {
    wire::Flow path;
    wire::Packet last_ack;
  };

  void Add(Time now, wire::QpNumber qp, const Entry& entry);
  bool Contains(wire::QpNumber qp) const { return entries_.contains(qp); }

  // Returns true if the packet duplicates an executed request, and repeats the ACK if one is due.
  bool Answer(Time now, const wire::Flow& from, const wire::Packet& packet, Port& port);

 private:
  void Expire(Time now);

  absl::flat_hash_map<wire::QpNumber, Entry> entries_;
  std::deque<std::pair<Time, wire::QpNumber>> by_age_;
};

}  // namespace verbsd::roce
