#include "protocol/roce/base/time_wait.h"

namespace verbsd::roce {

void TimeWait::Add(Time now, wire::QpNumber qp, const Entry& entry) {
  entries_[qp] = entry;
  by_age_.emplace_back(now, qp);
  Expire(now);
}

bool TimeWait::Answer(Time now, const wire::Flow& from, const wire::Packet& packet, Port& port) {
  Expire(now);
  const auto found = entries_.find(packet.destination_qp);
  if (found == entries_.end()) return false;
  const auto& [path, last_ack] = found->second;
  if (from.source != path.destination) return false;
  // A bulk leg sends a resync when it has missed an acknowledgement.
  if (packet.opcode == wire::Opcode::kBulkResync) {
    port.Send(path, last_ack);
    return true;
  }
  const wire::Psn last_psn(last_ack.psn);
  if ((packet.service != last_ack.service && !packet.on_bulk_leg()) ||
      !packet.is(wire::kSend | wire::kWrite) || wire::RestorePsn(packet.psn, last_psn) > last_psn) {
    return false;
  }
  if (packet.ack_request || packet.is(wire::kLast)) port.Send(path, last_ack);
  return true;
}

void TimeWait::Expire(Time now) {
  while (!by_age_.empty() &&
         (by_age_.size() > kCapacity || now - by_age_.front().first > kPeriod)) {
    entries_.erase(by_age_.front().second);
    by_age_.pop_front();
  }
}

}  // namespace verbsd::roce
