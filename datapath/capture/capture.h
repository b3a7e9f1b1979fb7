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

  // While one of these exists, every packet that is sent is attributed to its QP.
  class QpScope {
   public:
    QpScope(Capture& capture, const Subject& qp) : capture_(capture) {
      if (capture_.is_on()) capture_.current_qp_ = qp;
    }
    QpScope(QpScope&&) = delete;
    ~QpScope() { capture_.current_qp_.reset(); }

   private:
    Capture& capture_;
  };

  void Add(CaptureRing& ring, const CaptureFilter& filter) { readers_.push_back({&ring, filter}); }
  void Remove(const CaptureRing& ring);
  bool is_on() const { return !readers_.empty(); }

  void OnSent(uint16_t device, Bytes datagram) {
    if (is_on()) RecordForDevice(device, Kind::kSent, datagram);
    if (current_qp_) RecordForQp(*current_qp_, Kind::kSent, datagram);
  }
  // A datagram has reached a device that did not send it. `kind` is kReceived or kDropped.
  void OnArrival(uint16_t device, Kind kind, Bytes headers, Bytes payload = {}) {
    if (is_on()) RecordForDevice(device, kind, headers, payload);
  }
  // A datagram has reached a QP, or something else has happened to the QP.
  void OnQp(const Subject& qp, Kind kind, Bytes head, Bytes rest = {}) {
    if (is_on()) RecordForQp(qp, kind, head, rest);
  }
  // Without `for_device`, only the readers that follow the QP see the bytes.
  void OnStream(const Subject& qp, bool for_device, bool sent, const StreamPosition& position,
                Bytes bytes);

 private:
  struct Reader {
    CaptureRing* ring;
    CaptureFilter filter;
  };

  void RecordForDevice(uint16_t device, Kind kind, Bytes head, Bytes rest = {});
  void RecordForQp(const Subject& qp, Kind kind, Bytes head, Bytes rest = {});

  std::vector<Reader> readers_;
  std::optional<Subject> current_qp_;
};

}  // namespace verbsd::datapath
