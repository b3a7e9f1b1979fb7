#include "datapath/capture/tap.h"

#include <chrono>

#include "datapath/net/port.h"
#include "datapath/queues/qp.h"
#include "protocol/wire/icrc.h"

namespace verbsd::datapath {
namespace {

using Kind = TapRecord::Kind;

bool Allows(uint32_t wanted, uint32_t value) {
  return wanted == TapFilter::kAny || wanted == value;
}

bool IsPacket(Kind kind) { return kind < Kind::kState; }

void Write(TapRing& ring, const TapFilter& filter, TapRecord record, Bytes head, Bytes rest) {
  record.unix_time_ns = Duration(std::chrono::system_clock::now().time_since_epoch()).count();
  record.full_size = static_cast<uint32_t>(head.size() + rest.size());
  // Where no ICRC was computed, the buffer still has bytes of its last packet: another client's.
  const bool has_icrc = record.kind == Kind::kSent || record.kind == Kind::kReceived;
  record.size = record.full_size - (has_icrc ? uint32_t{wire::kIcrcSize} : 0);
  if (IsPacket(record.kind)) record.size = std::min(record.size, filter.snap_length);
  head = head.first(std::min<size_t>(head.size(), record.size));
  ring.Write(record, head, rest.first(record.size - head.size()));
}

}  // namespace

void Tap::Add(TapRing& ring, const TapFilter& filter) { listeners_.push_back({&ring, filter}); }

void Tap::Remove(const TapRing& ring) {
  std::erase_if(listeners_, [&](const Listener& listener) { return listener.ring == &ring; });
}

void Tap::OnStream(const Qp& qp, bool for_device, bool sent, const StreamPlace& place,
                   Bytes bytes) {
  const Kind kind = sent ? Kind::kSegmentSent : Kind::kSegmentReceived;
  if (for_device) RecordForDevice(qp.context().port().index(), kind, AsBytes(place), bytes);
  RecordForQp(qp, kind, AsBytes(place), bytes);
}

void Tap::RecordSent(uint16_t port, Bytes datagram) {
  RecordForDevice(port, Kind::kSent, datagram);
  if (running_ != nullptr) RecordForQp(*running_, Kind::kSent, datagram);
}

void Tap::RecordForDevice(uint16_t port, Kind kind, Bytes head, Bytes rest) {
  for (const auto& [ring, filter] : listeners_) {
    if (filter.follows_qps() || !Allows(filter.device, port)) continue;
    Write(*ring, filter, {.device = port, .kind = kind}, head, rest);
  }
}

void Tap::RecordForQp(const Qp& qp, Kind kind, Bytes head, Bytes rest) {
  RecordForQp(qp.context(), qp.spec().number, kind, head, rest);
}

void Tap::RecordForQp(const Context& context, uint32_t qp, Kind kind, Bytes head, Bytes rest) {
  const Context::Client& client = context.client();
  const uint16_t port = context.port().index();
  for (const auto& [ring, filter] : listeners_) {
    if (filter.follows_qps() && (IsPacket(kind) || filter.trace != 0) &&
        Allows(filter.device, port) && Allows(filter.uid, client.uid) &&
        Allows(filter.pid, client.pid) && Allows(filter.qp, qp)) {
      Write(*ring, filter, {.qp = qp, .pid = client.pid, .device = port, .kind = kind}, head, rest);
    }
  }
}

}  // namespace verbsd::datapath
