#include "protocol/iwarp/siw_guard.h"

#include <algorithm>

namespace verbsd::iwarp {
namespace {

constexpr Duration kFirstNudge = std::chrono::milliseconds(1);
constexpr Duration kLongestNudge = std::chrono::milliseconds(250);
// With no probe, the peer has this long to return from its last send.
constexpr Duration kTimeToFinishSending = std::chrono::milliseconds(100);

}  // namespace

// siw reports the connection established once it has read the RTR, and all that came with it,
// without error. An end of the stream before that crashes its kernel (iwcm.c, cm_close_handler).
void SiwGuard::Open(Time now, FpduWriter& writer) {
  if (may_probe_) Probe(now, writer, Wait::kOpening);
}

// siw fails a WR if our FIN arrives while it is still sending (siw_qp_tx.c, siw_qp_sq_proc_tx).
void SiwGuard::Close(Time now, FpduWriter& writer) {
  if (is_waiting() || !std::exchange(is_armed_, false) || !peer_may_be_sending_) return;
  has_probed_to_close_ = may_probe_;
  if (may_probe_) return Probe(now, writer, Wait::kClosing);
  wait_ = Wait::kTimeAlone;
  due_ = now + kTimeToFinishSending;
}

void SiwGuard::Probe(Time now, FpduWriter& writer, Wait wait) {
  constexpr auto kOpcode = wire::RdmapOpcode::kReadRequest;
  writer.Add({.opcode = kOpcode, .msn = writer.NextMsn(kOpcode)},
             AsBytes(wire::ReadRequest{.sink_stag = kAnyStag, .source_stag = kAnyStag}));
  writer.Flush();
  wait_ = wait;
  since_ = now;
  due_ = now + kFirstNudge;
}

void SiwGuard::Disarm() {
  is_armed_ = false;
  EndWait();
}

void SiwGuard::EndWait() {
  wait_ = Wait::kNone;
  due_ = kNever;
}

// siw sends its MPA reply before it watches its socket (siw_cm.c, siw_accept), and reads what came
// in between only when more comes. So Writes of no bytes follow the probe, at growing intervals.
void SiwGuard::OnDeadline(Time now, FpduWriter& writer, bool between_messages) {
  if (now < due_) return;
  if (!awaits_response()) return EndWait();
  due_ = now + std::min(now - since_, kLongestNudge);
  if (!is_opening() || !between_messages || writer.has_backlog()) return;
  writer.AddEmptyWrite();
  writer.Flush();
}

}  // namespace verbsd::iwarp
