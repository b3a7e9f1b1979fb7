#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "datapath/capture/capture_ring.h"

namespace verbsd::datapath {

// Copies what happens on one worker to whoever is capturing or tracing. With no reader, a call
// costs one branch. Datagrams start at the IP header.
class Capture {
 public:
  using Kind = CaptureRecord::Kind;

  // The QP that a record is about, and its owner.
  struct Subject {
    uint16_t device;
    pid_t pid;
    uid_t uid;
    uint32_t qp;
  };

  // While one lives, every packet that is sent is attributed to its QP.
  class Turn {
   public:
    Turn(Capture& capture, const Subject& qp) : capture_(capture) {
      if (capture_.is_on()) capture_.running_ = qp;
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { capture_.running_.reset(); }

   private:
    Capture& capture_;
  };

  void Add(CaptureRing& ring, const CaptureFilter& filter) { readers_.push_back({&ring, filter}); }
  void Remove(const CaptureRing& ring);
  bool is_on() const { return !readers_.empty(); }

  void OnSent(uint16_t device, Bytes datagram) {
    if (is_on()) RecordForDevice(device, Kind::kSent, datagram);
    if (running_) RecordForQp(*running_, Kind::kSent, datagram);
  }
  // A well-formed datagram has reached a device that did not send it itself.
  void OnArrival(uint16_t device, Bytes datagram) {
    if (is_on()) RecordForDevice(device, Kind::kReceived, datagram);
  }
  // A datagram has failed the port's checks.
  void OnDropped(uint16_t device, Bytes datagram) {
    if (is_on()) RecordForDevice(device, Kind::kDropped, datagram);
  }
  // A datagram has reached a QP, or something else has happened to the QP.
  void OnQp(const Subject& qp, Kind kind, Bytes body) {
    if (is_on()) RecordForQp(qp, kind, body);
  }
  // Without `for_device`, only the readers that follow the QP see the bytes.
  void OnStream(const Subject& qp, bool for_device, bool sent, const StreamPlace& place,
                Bytes bytes);

 private:
  struct Reader {
    CaptureRing* ring;
    CaptureFilter filter;
  };

  void RecordForDevice(uint16_t device, Kind kind, Bytes head, Bytes rest = {});
  void RecordForQp(const Subject& qp, Kind kind, Bytes head, Bytes rest = {});

  std::vector<Reader> readers_;
  std::optional<Subject> running_;
};

}  // namespace verbsd::datapath
