#include "daemon/verbsctl/capture_reader.h"

#include <poll.h>

#include <csignal>
#include <iostream>

#include <absl/strings/str_format.h>

#include "daemon/verbsctl/connection.h"
#include "protocol/tcp/segment.h"
#include "protocol/wire/icrc.h"

namespace verbsd::verbsctl {
namespace {

using datapath::CaptureRecord;
using datapath::CaptureRing;

// The reader polls the rings, so that a capture costs the workers no system call.
constexpr int kPollMs = 2;
constexpr unsigned kRecordsBetweenPolls = 4096;

// Replaces the StreamPosition with IP and TCP headers. They are synthesised from the stream's
// addresses and offsets, so that Wireshark can dissect MPA.
void FrameAsSegment(CaptureRecord& record, std::vector<uint8_t>& body) {
  Bytes payload = body;
  const auto place = Take<datapath::StreamPosition>(payload);
  tcp::Endpoints ends{place.local, place.remote, place.local_port, place.remote_port};
  tcp::Segment segment{.seq = place.sent + 1,
                       .ack = place.received + 1,
                       .flags = tcp::kAck | tcp::kPsh,
                       .window = UINT16_MAX};
  if (record.kind == CaptureRecord::Kind::kSegmentReceived) {
    ends = {place.remote, place.local, place.remote_port, place.local_port};
    std::swap(segment.seq, segment.ack);
  }
  std::vector<uint8_t> datagram(ends.header_size() + record.full_size - sizeof place);
  std::ranges::copy(payload, MutableBytes(datagram).subspan(ends.header_size()).begin());
  tcp::EmitSegment(ends, 0, segment, datagram);
  record.full_size = static_cast<uint32_t>(datagram.size());
  datagram.resize(ends.header_size() + payload.size());
  body = std::move(datagram);
}

}  // namespace

CaptureReader::CaptureReader(const Options& options, datapath::CaptureFilter filter)
    : max_records_(options.count ? *options.count : UINT64_MAX) {
  if (options.device) {
    const Json report = FetchReport(abi::Topic::kOverview);
    filter.device = FindDevice(report["status"]["devices"], *options.device)["number"];
  }
  filter.snap_length = std::max<uint32_t>(filter.snap_length, sizeof(datapath::StreamPosition));
  filter.pid = options.pid.value_or(filter.pid);
  filter.qp = options.qp.value_or(filter.qp);
  const auto is_wanted = [&](const Json& qp) { return qp["lqpn"] == filter.qp; };
  if (options.qp && std::ranges::none_of(FetchReport(abi::Topic::kResources)["qp"], is_wanted)) {
    throw std::runtime_error(absl::StrFormat(
        "there is no QP 0x%x that you may see: `verbsctl res qp` lists them", filter.qp));
  }
  connection_ = Connect();
  mapping_ = MapReport(connection_, abi::Topic::kCapture, AsBytes(filter));
  rings_ = {reinterpret_cast<CaptureRing*>(mapping_.bytes().data()),
            mapping_.bytes().size() / sizeof(CaptureRing)};
  if (options.duration) deadline_ = Now() + *options.duration;
}

int CaptureReader::Follow(const Visitor& visit, const std::function<void()>& flush) {
  const UniqueFd signals = CatchSignals({SIGINT, SIGTERM});
  std::cerr << "verbsctl: listening\n";
  std::array<pollfd, 2> ends{{{signals.get(), POLLIN}, {connection_.get(), POLLIN}}};
  for (bool stop = false; !stop && visited_ < max_records_;) {
    unsigned left = kRecordsBetweenPolls;
    while (left > 0 && VisitNext(visit)) --left;
    if (left > 0) flush();
    stop = poll(ends.data(), ends.size(), left > 0 ? kPollMs : 0) > 0 || Now() >= deadline_;
  }
  // Disconnecting ends the capture, so the workers stop writing and the rings can be drained.
  connection_ = {};
  while (VisitNext(visit)) continue;
  flush();

  uint64_t lost = 0;
  for (const CaptureRing& ring : rings_) lost += ring.lost();
  std::cerr << "verbsctl: " << visited_ << " records, and " << lost << " lost to a full buffer\n";
  if (ends[1].revents != 0) std::cerr << "verbsctl: the daemon has gone\n";
  return ends[1].revents != 0 ? 1 : 0;
}

bool CaptureReader::VisitNext(const Visitor& visit) {
  CaptureRing* oldest = nullptr;
  CaptureRecord record{};
  for (CaptureRing& ring : rings_) {
    CaptureRecord next{};
    if (!ring.Peek(next)) continue;
    if (oldest != nullptr && next.unix_time_ns >= record.unix_time_ns) continue;
    oldest = &ring;
    record = next;
  }
  if (oldest == nullptr || visited_ == max_records_) return false;
  body_.resize(record.size);
  oldest->Take(body_);

  using enum CaptureRecord::Kind;
  // What the port has dropped may be malformed, and is shown as it came.
  const bool is_well_formed = record.kind < kDropped || (record.kind == kDropped && record.qp != 0);
  if (is_well_formed && record.size + wire::kIcrcSize == record.full_size) {
    body_.resize(record.full_size);
    wire::SealIcrc(body_);
  }
  if (record.kind == kSegmentSent || record.kind == kSegmentReceived) FrameAsSegment(record, body_);
  ++visited_;
  visit(record, body_);
  return true;
}

}  // namespace verbsd::verbsctl
