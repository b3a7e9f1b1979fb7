#include <iostream>

#include <absl/strings/str_format.h>
#include <absl/time/time.h>

#include "daemon/verbsctl/capture_reader.h"
#include "daemon/verbsctl/connection.h"
#include "protocol/counters.h"
#include "protocol/tcp/segment.h"
#include "protocol/verbs/names.h"
#include "protocol/wire/packet.h"
#include "protocol/wire/udp_ip.h"

// `verbsctl debug` prints a line for each packet, state change, event and completion of a QP.
namespace verbsd::verbsctl {
namespace {

using datapath::CaptureRecord;

std::string OpcodeName(wire::Opcode opcode) {
  // clang-format off
  static constexpr std::array kNames{
      "SEND_FIRST", "SEND_MIDDLE", "SEND_LAST", "SEND_LAST_IMM", "SEND_ONLY", "SEND_ONLY_IMM",
      "WRITE_FIRST", "WRITE_MIDDLE", "WRITE_LAST", "WRITE_LAST_IMM", "WRITE_ONLY", "WRITE_ONLY_IMM",
      "READ_REQUEST", "READ_RESPONSE_FIRST", "READ_RESPONSE_MIDDLE", "READ_RESPONSE_LAST",
      "READ_RESPONSE_ONLY", "ACKNOWLEDGE", "ATOMIC_ACKNOWLEDGE", "COMPARE_SWAP", "FETCH_ADD", "",
      "SEND_LAST_INV", "SEND_ONLY_INV", "STATUS", "RESYNC", "OFFER", "", "FLUSH", "ATOMIC_WRITE"};
  // clang-format on
  return verbs::NameIn(kNames, static_cast<size_t>(opcode));
}

std::string DescribeAeth(const wire::Aeth& aeth) {
  static constexpr std::array kNaks{"sequence error", "invalid request", "remote access error",
                                    "remote operational error"};
  if (aeth.kind() == wire::Aeth::Kind::kRnrNak) return " RNR NAK: no receive is posted";
  if (aeth.kind() != wire::Aeth::Kind::kNak) return "";
  return " NAK: " + verbs::NameIn(kNaks, static_cast<size_t>(aeth.nak_code()));
}

std::string DescribeBulk(const wire::Packet& packet, const std::string& plain) {
  const uint32_t bsn = packet.beth.bsn;
  if (packet.opcode == wire::Opcode::kBulkOffer) return "bulk OFFER";
  if (packet.opcode == wire::Opcode::kBulkResync) return absl::StrCat("bulk RESYNC bsn ", bsn);
  if (packet.opcode == wire::Opcode::kBulkStatus) {
    return absl::StrCat("bulk ", plain, " expects bsn ", uint32_t{packet.seth.expected}, " window ",
                        uint16_t{packet.seth.window});
  }
  return absl::StrCat("bulk ", plain, " bsn ", bsn, packet.beth.attempt > 0 ? " again" : "");
}

std::string DescribeHeaders(const wire::Packet& packet) {
  if (packet.service == wire::Service::kCnp) return "CNP";
  std::string text = absl::StrCat(OpcodeName(packet.opcode), " psn ", packet.psn);
  if (packet.on_bulk_leg()) text = DescribeBulk(packet, text);
  if (packet.is(wire::kBulkControl)) return text;
  if (packet.has_xrceth())
    absl::StrAppend(&text, " srq 0x", absl::Hex(uint32_t{packet.xrceth.srq}));
  if (packet.is(wire::kHasPayload)) absl::StrAppend(&text, " bytes ", packet.payload.size());
  if (packet.is(wire::kHasReth)) {
    absl::StrAppendFormat(&text, " address 0x%x rkey 0x%x length %u",
                          uint64_t{packet.reth.virtual_address}, ToInteger(packet.reth.rkey),
                          uint32_t{packet.reth.dma_length});
  }
  if (packet.is(wire::kHasAeth)) text += DescribeAeth(packet.aeth);
  return packet.ack_request ? text + " ack-request" : text;
}

// A packet that has reached no QP is shown with its sender, and the QP that it names.
std::string DescribePacket(const CaptureRecord& record, Bytes headers) {
  std::vector<uint8_t> whole(headers.begin(), headers.end());
  whole.resize(record.full_size);
  wire::Datagram datagram;
  wire::Packet packet;
  if (wire::ParseDatagram(whole, datagram)) return "a malformed packet";
  const std::string from = record.qp == 0 ? " from " + datagram.flow.source.ToString() : "";
  if (wire::ParsePacket(datagram.payload, packet)) return "a malformed packet" + from;
  if (record.qp != 0) return DescribeHeaders(packet);
  return absl::StrCat(DescribeHeaders(packet), from, " for QP 0x",
                      absl::Hex(ToInteger(packet.destination_qp)));
}

std::string DescribeDrop(const CaptureRecord& record, Bytes headers) {
  return "rx " + DescribePacket(record, headers) + " dropped: " +
         (record.reason == CaptureRecord::kInjected
              ? "an injected fault"
              : std::string(NameOf(static_cast<PortCounter>(record.reason))));
}

std::string DescribeSegment(const CaptureRecord& record, Bytes headers) {
  const size_t ip_size = headers[0] >> 4 == 4 ? sizeof(wire::Ipv4Header) : sizeof(wire::Ipv6Header);
  return absl::StrCat("stream bytes ", record.full_size - ip_size - sizeof(tcp::Header));
}

// In an error completion, the opcode and the byte count are undefined.
std::string DescribeCompletion(const ibv_wc& completion) {
  return absl::StrCat(
      "completion wr_id 0x", absl::Hex(completion.wr_id), " ",
      completion.status != IBV_WC_SUCCESS
          ? verbs::StatusName(completion.status)
          : absl::StrCat(verbs::OpcodeName(completion.opcode), " bytes ", completion.byte_len));
}

std::map<uint32_t, std::string> DeviceNamesByNumber() {
  std::map<uint32_t, std::string> names;
  const Json report = FetchReport(abi::Topic::kOverview);
  for (const auto& each : report["status"]["devices"].items())
    names[each.value()["number"]] = each.key();
  return names;
}

std::string Describe(const CaptureRecord& record, Bytes body) {
  using enum CaptureRecord::Kind;
  switch (record.kind) {
    case kSent:
      return "tx " + DescribePacket(record, body);
    case kReceived:
      return "rx " + DescribePacket(record, body);
    case kUnsent:
      return "tx " + DescribePacket(record, body) + " dropped: an injected fault";
    case kDropped:
      return DescribeDrop(record, body);
    case kSegmentSent:
      return "tx " + DescribeSegment(record, body);
    case kSegmentReceived:
      return "rx " + DescribeSegment(record, body);
    case kState:
      return "state " + verbs::StateName(Take<ibv_qp_state>(body));
    case kEvent:
      return "event " + verbs::EventName(Take<ibv_event_type>(body));
    case kCompletion:
      return DescribeCompletion(Take<ibv_wc>(body));
    case kFailure:
      return "failure: " + std::string(body.begin(), body.end());
  }
  return "";
}

}  // namespace

int Debug(const Options& options) {
  constexpr uint32_t kSnapLength = 96;  // The longest headers fit in this.
  CaptureReader reader(options, {.snap_length = kSnapLength, .trace = 1});
  auto devices = DeviceNamesByNumber();
  const absl::TimeZone zone = absl::LocalTimeZone();
  const auto print = [&](const CaptureRecord& record, Bytes body) {
    if (!devices.contains(record.device)) devices.merge(DeviceNamesByNumber());
    const std::string owner =
        record.qp != 0 ? absl::StrFormat(" pid %d QP 0x%x", record.pid, record.qp) : "";
    std::cout << absl::StrFormat(
        "%s %s%s %s\n",
        absl::FormatTime("%H:%M:%E6S", absl::FromUnixNanos(record.unix_time_ns), zone),
        devices[record.device], owner, Describe(record, body));
  };
  return reader.Follow(print, [] { std::cout.flush(); });
}

}  // namespace verbsd::verbsctl
