#pragma once

#include <cstddef>
#include <vector>

#include "protocol/verbs/fault_injector.h"
#include "protocol/wire/rdmap.h"

namespace verbsd::iwarp {

// One direction of a stream under injected faults. TCP hides loss, reordering, duplicates and ECN
// marks from MPA, so all that remains of them is that the stream waits.
class Transit {
 public:
  Transit(verbs::FaultInjector& faults, verbs::Direction direction)
      : faults_(faults), direction_(direction) {}

  // Moves the clock, and sends lost FPDUs again if their time has come.
  void Advance(Time now);
  // Takes an FPDU that set out at `start`. Returns whether it is to be corrupted.
  bool Add(Time start, wire::RdmapOpcode opcode, size_t size);
  // Ends any delay. What is lost is sent again by the next Advance.
  void Hurry() { due_ = {}; }

  Time now() const { return now_; }
  // Whether some FPDU that was added may not pass yet.
  bool is_blocked() const { return now_ < due_ || !lost_.empty(); }
  Time deadline() const { return is_blocked() ? due_ : kNever; }
  // Returns for how long some FPDU has been lost at every attempt.
  Duration silence() const { return lost_.empty() ? Duration{} : now_ - lost_since_; }

 private:
  struct Fpdu {
    verbs::Traffic traffic;
    size_t size;
  };

  bool Attempt(Time start, const Fpdu& fpdu);

  verbs::FaultInjector& faults_;
  const verbs::Direction direction_;
  Time now_{};
  Time due_{};
  std::vector<Fpdu> lost_;
  Time lost_since_{};
};

}  // namespace verbsd::iwarp
