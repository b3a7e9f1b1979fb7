#include "datapath/capture/capture.h"

#include <chrono>

#include "protocol/time.h"
#include "protocol/wire/icrc.h"

namespace verbsd::datapath {
namespace {

using Kind = CaptureRecord::Kind;

bool Allows(uint32_t wanted, uint32_t value) {
  return wanted == CaptureFilter::kAny || wanted == value;
}

bool IsDatagram(Kind kind) { return kind <= Kind::kDropped; }
bool IsPacket(Kind kind) { return kind < Kind::kState; }

// If no ICRC was computed, its place has stale bytes, which may be another client's.
void Write(CaptureRing& ring, const CaptureFilter& filter, CaptureRecord record, Bytes head,
           Bytes rest, bool omits_icrc) {
  record.unix_time_ns = Duration(std::chrono::system_clock::now().time_since_epoch()).count();
  record.full_size = static_cast<uint32_t>(head.size() + rest.size());
  record.size = record.full_size - (omits_icrc ? uint32_t{wire::kIcrcSize} : 0);
  if (IsPacket(record.kind)) record.size = std::min(record.size, filter.snap_length);
  head = head.first(std::min<size_t>(head.size(), record.size));
  ring.Write(record, head, rest.first(record.size - head.size()));
}

}  // namespace

void Capture::Remove(const CaptureRing& ring) {
  std::erase_if(readers_, [&](const Reader& reader) { return reader.ring == &ring; });
}

void Capture::OnStream(const Subject& qp, bool for_device, bool sent,
                       const StreamPosition& position, Bytes bytes) {
  const Kind kind = sent ? Kind::kSegmentSent : Kind::kSegmentReceived;
  if (for_device) RecordForDevice(qp.device, kind, AsBytes(position), bytes);
  RecordForQp(qp, kind, AsBytes(position), bytes);
}

void Capture::RecordForDevice(uint16_t device, Kind kind, Bytes head, Bytes rest) {
  for (const auto& [ring, filter] : readers_) {
    if (filter.follows_qps() || !Allows(filter.device, device)) continue;
    Write(*ring, filter, {.device = device, .kind = kind}, head, rest, IsDatagram(kind));
  }
}

// A trace shows these too, unless it is confined to some QPs: they may be anyone's.
void Capture::OnDropped(uint16_t device, PortCounter reason, Bytes headers, Bytes payload,
                        bool has_icrc) {
  const CaptureRecord record{
      .device = device, .kind = Kind::kDropped, .reason = static_cast<uint8_t>(reason)};
  for (const auto& [ring, filter] : readers_) {
    if (filter.selects_qps() || !Allows(filter.device, device)) continue;
    Write(*ring, filter, record, headers, payload, !has_icrc && payload.size() >= wire::kIcrcSize);
  }
}

void Capture::RecordArrival(Kind kind, uint8_t reason) {
  const auto [qp, headers, payload] = *std::exchange(arriving_, std::nullopt);
  RecordForQp(qp, kind, headers, payload, reason);
}

void Capture::RecordForQp(const Subject& qp, Kind kind, Bytes head, Bytes rest, uint8_t reason) {
  if (arriving_) RecordArrival(Kind::kReceived);
  const CaptureRecord record{
      .qp = qp.qp, .pid = qp.pid, .device = qp.device, .kind = kind, .reason = reason};
  const bool is_on_wire = IsPacket(kind) && kind != Kind::kUnsent;
  for (const auto& [ring, filter] : readers_) {
    if (filter.follows_qps() && (is_on_wire || filter.trace != 0) &&
        Allows(filter.device, qp.device) && Allows(filter.uid, qp.uid) &&
        Allows(filter.pid, qp.pid) && Allows(filter.qp, qp.qp)) {
      Write(*ring, filter, record, head, rest, IsDatagram(kind));
    }
  }
}

}  // namespace verbsd::datapath
