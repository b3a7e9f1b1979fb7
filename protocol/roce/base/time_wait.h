#pragma once

#include <deque>

#include <absl/container/flat_hash_map.h>

#include "protocol/roce/base/port.h"
#include "protocol/time.h"
#include "protocol/wire/packet.h"
#include "protocol/wire/psn.h"

namespace verbsd::roce {

// Remembers RC QPs for a while after they are destroyed. Programs exit on their last receive, and
// if that ACK is lost, the peer would be told that a message failed which was in fact delivered.
// It also keeps a QP number from being used again while old packets may be about.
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

  // If the packet repeats a request that the QP had carried out, acknowledges it again.
  bool Answer(Time now, const wire::Flow& from, const wire::Packet& packet, Port& port);

 private:
  void Expire(Time now);

  absl::flat_hash_map<wire::QpNumber, Entry> entries_;
  std::deque<std::pair<Time, wire::QpNumber>> by_age_;
};

}  // namespace verbsd::roce
