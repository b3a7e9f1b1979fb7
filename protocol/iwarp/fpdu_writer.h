#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/counters.h"
#include "protocol/iwarp/scratch.h"
#include "protocol/verbs/scatter_gather.h"
#include "protocol/wire/ddp.h"
#include "protocol/wire/fpdu.h"

namespace verbsd::iwarp {

// How far a turn has brought a message.
enum class Progress : uint8_t { kNone, kPart, kWhole, kFault };

// Cuts messages into DDP segments and frames them. It only ever takes whole FPDUs, so nothing can
// come into the middle of one: what the stream will not take yet waits in a backlog.
class FpduWriter {
 public:
  // `preamble` goes before the first FPDU.
  FpduWriter(ByteStream& stream, Scratch& scratch, PortCounters& counters, wire::Framing framing,
             Bytes preamble);

  void BeginTurn(size_t most);
  bool has_room() const { return backlog_.empty() && added_ < turn_end_; }
  bool has_backlog() const { return !backlog_.empty(); }
  // Must end each turn.
  void Flush();

  // Counted from the start of the preamble.
  uint64_t added() const { return added_; }
  uint64_t written() const { return added_ - staged_ - backlog_.size(); }

  // The number for a new message on an untagged queue.
  uint32_t NextMsn(wire::RdmapOpcode opcode) { return ++last_msn_[wire::QueueOf(opcode)]; }

  // Adds a message of one short segment, room or no room.
  void Add(const wire::Segment& header, Bytes payload);

  // Adds what there is room for of a message that starts with `first` and has `length` bytes, and
  // moves `sent` on. `open` takes an offset and a size, and gives a verbs::Gather for those bytes.
  Progress Add(const wire::Segment& first, uint32_t length, uint32_t& sent, auto open) {
    const size_t each = max_ulpdu_ - first.header_size();
    const size_t room = ((turn_end_ - added_) / each + 1) * each;
    verbs::Gather gather = open(sent, static_cast<uint32_t>(std::min<size_t>(length - sent, room)));
    wire::Segment segment = first;
    do {
      const auto size = static_cast<uint32_t>(std::min<size_t>(length - sent, each));
      segment.offset = first.offset + sent;
      segment.last = sent + size == length;
      if (!gather.CopyTo(Open(segment).first(size))) return Progress::kFault;
      Seal(segment.header_size() + size);
      sent += size;
    } while (!segment.last && has_room());
    return segment.last ? Progress::kWhole : Progress::kPart;
  }

 private:
  // Returns the room for the payload.
  MutableBytes Open(const wire::Segment& header);
  void Seal(size_t ulpdu_size);

  ByteStream& stream_;
  Scratch& scratch_;
  PortCounters& counters_;
  const wire::Framing framing_;
  const size_t preamble_size_;
  size_t max_ulpdu_ = 0;
  uint64_t added_;
  uint64_t turn_end_ = 0;
  size_t staged_ = 0;  // In the scratch.
  std::vector<uint8_t> backlog_;
  std::array<uint32_t, wire::kQueueCount> last_msn_{};
};

}  // namespace verbsd::iwarp
