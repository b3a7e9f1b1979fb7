#pragma once

#include "protocol/iwarp/fpdu_writer.h"
#include "protocol/iwarp/startup.h"
#include "protocol/time.h"

namespace verbsd::iwarp {

// Keeps a peer that may be Linux's siw out of three races, which docs/iwarp.md describes. Its probe
// is a Read of no bytes, whose STag no peer may check (RFC 5040 5.2.1). siw reads and sends in
// order, so the response proves that it has read all that we sent, and has finished its own sends.
class SiwGuard {
 public:
  explicit SiwGuard(const NegotiatedParams& negotiated)
      : may_probe_(negotiated.may_probe), is_armed_(negotiated.may_be_siw) {}

  // An initiator calls this after its RTR, and then sends no request while is_opening().
  void Open(Time now, FpduWriter& writer);
  bool is_opening() const { return wait_ == Wait::kOpening; }
  bool has_waited(Time now, Duration long_enough) const { return now - since_ >= long_enough; }

  // Sees each segment from the peer. Returns true if it is the response to a probe.
  bool Take(const wire::Segment& segment) {
    peer_may_be_sending_ = !awaits_response() || !IsEmptyReadResponse(segment);
    if (!peer_may_be_sending_) EndWait();
    return !peer_may_be_sending_;
  }

  // Starts to wait for the peer's last send, if need be. The peer's Read queue must have room.
  void Close(Time now, FpduWriter& writer);
  // The peer's Read queue may be full, so Close can only let time pass.
  void ForgoProbe() { may_probe_ = false; }
  bool has_probed_to_close() const { return has_probed_to_close_; }

  // The stream must not end while this is true.
  bool is_waiting() const { return wait_ != Wait::kNone; }
  // Close may still have work to do while this is true.
  bool is_armed() const { return is_armed_; }
  // Stops waiting for good, as when the stream has failed.
  void Disarm();
  Time deadline() const { return due_; }
  // `between_messages` says that the writer has not framed only part of a message.
  void OnDeadline(Time now, FpduWriter& writer, bool between_messages);

 private:
  enum class Wait : uint8_t { kNone, kOpening, kClosing, kTimeAlone };

  static bool IsEmptyReadResponse(const wire::Segment& segment) {
    return segment.opcode == wire::RdmapOpcode::kReadResponse && segment.last &&
           segment.payload.empty();
  }
  bool awaits_response() const { return wait_ == Wait::kOpening || wait_ == Wait::kClosing; }
  void Probe(Time now, FpduWriter& writer, Wait wait);
  void EndWait();

  bool may_probe_;
  bool is_armed_;
  bool has_probed_to_close_ = false;
  bool peer_may_be_sending_ = false;
  Wait wait_ = Wait::kNone;
  Time since_{};
  Time due_ = kNever;
};

}  // namespace verbsd::iwarp
