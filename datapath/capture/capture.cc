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

bool IsPacket(Kind kind) { return kind < Kind::kState; }

void Write(CaptureRing& ring, const CaptureFilter& filter, CaptureRecord record, Bytes head,
           Bytes rest) {
  record.unix_time_ns = Duration(std::chrono::system_clock::now().time_since_epoch()).count();
  record.full_size = static_cast<uint32_t>(head.size() + rest.size());
  // If no ICRC was computed, its place has stale bytes, which may be another client's.
  const bool has_icrc = record.kind == Kind::kSent || record.kind == Kind::kReceived;
  record.size = record.full_size - (has_icrc ? uint32_t{wire::kIcrcSize} : 0);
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
    Write(*ring, filter, {.device = device, .kind = kind}, head, rest);
  }
}

void Capture::RecordForQp(const Subject& qp, Kind kind, Bytes head, Bytes rest) {
  const CaptureRecord record{.qp = qp.qp, .pid = qp.pid, .device = qp.device, .kind = kind};
  for (const auto& [ring, filter] : readers_) {
    if (filter.follows_qps() && (IsPacket(kind) || filter.trace != 0) &&
        Allows(filter.device, qp.device) && Allows(filter.uid, qp.uid) &&
        Allows(filter.pid, qp.pid) && Allows(filter.qp, qp.qp)) {
      Write(*ring, filter, record, head, rest);
    }
  }
}

}  // namespace verbsd::datapath
