#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/counters.h"
#include "protocol/iwarp/scratch.h"
#include "protocol/iwarp/transit.h"
#include "protocol/verbs/scatter_gather.h"
#include "protocol/wire/ddp.h"
#include "protocol/wire/fpdu.h"

namespace verbsd::iwarp {

// How much of a message one call has sent.
enum class Progress : uint8_t { kNone, kPart, kWhole, kFault };

// The STag of a message with no bytes. Some RNICs check it even so, and treat 0 as privileged.
inline constexpr wire::MemoryKey kAnyStag{1};

// Splits messages into DDP segments (RFC 5041 5.2) of at most the MULPDU (RFC 5044 4.5), and frames
// them. What the stream does not accept waits in a backlog, so one FPDU never interrupts another.
class FpduWriter {
 public:
  // `preamble` is the MPA Reply Frame, if one is to precede the first FPDU.
  FpduWriter(ByteStream& stream, Scratch& scratch, PortCounters& counters, wire::Framing framing,
             Bytes preamble);

  // Starts each FPDU in a new TCP segment, at the cost of a write for each message.
  void AlignWithSegments();
  // Has each FPDU meet injected faults, or with null no longer.
  void UseTransit(Transit* transit) { transit_ = transit; }
  void BeginTurn(size_t max_bytes);
  bool has_room() const { return backlog_.empty() && added_ < turn_end_; }
  bool has_backlog() const { return !backlog_.empty(); }
  bool is_flushed() const { return written() == added(); }
  // Every turn must end with this call, because other QPs reuse the scratch buffer.
  void Flush();

  // These count the bytes framed, and those that the stream has accepted, with the preamble.
  uint64_t added() const { return added_; }
  uint64_t written() const { return added_ - staged_ - backlog_.size(); }
  uint64_t fpdus() const { return fpdus_; }
  // Returns the size of the FPDUs alone.
  uint64_t position() const { return added_ - preamble_size_; }

  // Returns the message sequence number (MSN) for a new untagged message.
  uint32_t NextMsn(wire::RdmapOpcode opcode) { return ++last_msn_[wire::QueueOf(opcode)]; }

  // Adds a message of one short segment, even if has_room() is false.
  void Add(const wire::Segment& header, Bytes payload);
  void AddEmptyWrite() { Add({.opcode = wire::RdmapOpcode::kWrite, .stag = kAnyStag}, {}); }

  // Adds as much as fits of a `length`-byte message whose first header is `first`, and advances
  // `sent`. `make_gather` takes an offset and a size, and returns a verbs::Gather for those bytes.
  Progress Add(const wire::Segment& first, uint32_t length, uint32_t& sent, auto make_gather) {
    const size_t max_payload = max_ulpdu_ - first.header_size();
    const size_t room = ((turn_end_ - added_) / max_payload + 1) * max_payload;
    verbs::Gather gather =
        make_gather(sent, static_cast<uint32_t>(std::min<size_t>(length - sent, room)));
    wire::Segment segment = first;
    do {
      const auto size = static_cast<uint32_t>(std::min<size_t>(length - sent, max_payload));
      segment.offset = first.offset + sent;
      segment.last = sent + size == length;
      if (!gather.CopyTo(BeginFpdu(segment).first(size))) {
        return gather.is_stalled() ? Progress::kPart : Progress::kFault;
      }
      FinishFpdu(segment, size);
      sent += size;
    } while (!segment.last && has_room());
    return segment.last ? Progress::kWhole : Progress::kPart;
  }

 private:
  // Writes the DDP header, and returns the space for the payload.
  MutableBytes BeginFpdu(const wire::Segment& header);
  void FinishFpdu(const wire::Segment& header, size_t payload_size);

  ByteStream& stream_;
  Scratch& scratch_;
  PortCounters& counters_;
  const wire::Framing framing_;
  const size_t preamble_size_;
  Transit* transit_ = nullptr;
  bool aligns_ = false;
  size_t segment_size_ = 0;
  size_t max_ulpdu_ = 0;
  uint64_t added_;
  uint64_t fpdus_ = 0;
  uint64_t turn_end_ = 0;
  size_t staged_ = 0;  // The number of bytes in the scratch buffer.
  std::vector<uint8_t> backlog_;
  std::array<uint32_t, wire::kQueueCount> last_msn_{};
};

}  // namespace verbsd::iwarp
