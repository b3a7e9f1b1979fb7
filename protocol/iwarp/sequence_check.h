#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "protocol/iwarp/fault.h"
#include "protocol/wire/ddp.h"

namespace verbsd::iwarp {

// What can be said of a segment from its header and those before it (RFC 5041 7.1, RFC 5040 7.2).
class SequenceCheck {
 public:
  explicit SequenceCheck(bool extensions) : extensions_(extensions) {}

  Failure<Fault> Check(const wire::Segment& segment) const;
  // Moves past a segment that was checked and taken.
  void Advance(const wire::Segment& segment);

  bool in_message() const { return queues_[wire::kSendQueue].opcode.has_value(); }

 private:
  struct Queue {
    uint32_t msn = 1;
    uint64_t offset = 0;
    std::optional<wire::RdmapOpcode> opcode;  // Of the message that is under way.
  };

  Failure<Fault> CheckDdp(const wire::Segment& segment) const;
  Failure<Fault> CheckRdmap(const wire::Segment& segment) const;

  bool extensions_;
  std::array<Queue, wire::kQueueCount> queues_;
};

}  // namespace verbsd::iwarp
