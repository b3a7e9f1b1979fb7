#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "datapath/capture/capture_ring.h"
#include "protocol/counters.h"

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

  // This exists while a datagram is being delivered to a QP. Its record waits until the QP has
  // dropped it, or has done anything else, so that it says which.
  class Arrival {
   public:
    Arrival(Capture& capture, const Subject& qp, Bytes headers, Bytes payload) : capture_(capture) {
      if (capture_.is_on()) capture_.arriving_ = {qp, headers, payload};
    }
    Arrival(Arrival&&) = delete;
    ~Arrival() {
      if (capture_.arriving_) capture_.RecordArrival(Kind::kReceived);
    }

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
  // A datagram has reached a device that did not send it.
  void OnReceived(uint16_t device, Bytes headers, Bytes payload) {
    if (is_on()) RecordForDevice(device, Kind::kReceived, headers, payload);
  }
  // The device has dropped a datagram before any QP had it.
  void OnDropped(uint16_t device, PortCounter reason, Bytes headers, Bytes payload, bool has_icrc);
  // The QP has dropped the datagram of the Arrival. With no reason, an injected fault has.
  void OnArrivalDropped(std::optional<PortCounter> reason) {
    if (!arriving_) return;
    RecordArrival(Kind::kDropped,
                  reason ? static_cast<uint8_t>(*reason) : CaptureRecord::kInjected);
  }
  // A QP has changed its state, completed a WR, had an event or failed, or lost a packet to a
  // fault.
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

  struct Datagram {
    Subject qp;
    Bytes headers, payload;
  };

  void RecordForDevice(uint16_t device, Kind kind, Bytes head, Bytes rest = {});
  void RecordForQp(const Subject& qp, Kind kind, Bytes head, Bytes rest = {}, uint8_t reason = 0);
  void RecordArrival(Kind kind, uint8_t reason = 0);

  std::vector<Reader> readers_;
  std::optional<Subject> current_qp_;
  std::optional<Datagram> arriving_;
};

}  // namespace verbsd::datapath
