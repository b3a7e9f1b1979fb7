#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "protocol/iwarp/fault.h"
#include "protocol/wire/ddp.h"

namespace verbsd::iwarp {

// Validates a segment's DDP and RDMAP headers, given the segments before it.
class SequenceCheck {
 public:
  explicit SequenceCheck(bool extensions) : extensions_(extensions) {}

  // CheckRdmap requires that CheckDdp has passed.
  Failure<Fault> CheckDdp(const wire::Segment& segment) const;
  Failure<Fault> CheckRdmap(const wire::Segment& segment) const;
  // Records that a valid segment has been consumed.
  void Advance(const wire::Segment& segment);

  bool in_message() const { return queues_[wire::kSendQueue].opcode.has_value(); }

 private:
  struct Queue {
    uint32_t msn = 1;
    uint64_t offset = 0;
    std::optional<wire::RdmapOpcode> opcode;  // This is set while a message is in progress.
  };

  bool extensions_;
  std::array<Queue, wire::kQueueCount> queues_;
};

}  // namespace verbsd::iwarp
