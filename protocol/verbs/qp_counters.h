#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "protocol/counters.h"

namespace verbsd::verbs {

// One QP's share of the port counters that tell most about it. Only the QP's thread uses it.
class QpCounters {
 public:
  using enum PortCounter;
  // clang-format off
  static constexpr std::array kKept{
      kSentPkts, kSentBytes, kRcvdPkts, kRcvdBytes, kRdmaSends, kRdmaRecvs,
      kRxWriteRequests, kRxReadRequests, kRxAtomicRequests, kOutOfBuffer,
      kRetransmittedPkts, kBulkRetransmittedPkts, kDuplicateRequest, kOutOfSequence,
      kPacketSeqErr, kLocalAckTimeoutErr, kRnrNakRetryErr, kDropStaleResponse,
      kTcpOutSegs, kTcpRetransSegs};
  // clang-format on

  // Callers name the counter as a constant, so the compiler removes the lookup.
  void Add(PortCounter counter, uint64_t amount) {
    if (const size_t slot = SlotOf(counter); slot < kKept.size()) values_[slot] += amount;
  }
  uint64_t operator[](PortCounter counter) const { return values_.at(SlotOf(counter)); }
  uint64_t retransmissions() const {
    return (*this)[kRetransmittedPkts] + (*this)[kBulkRetransmittedPkts] + (*this)[kTcpRetransSegs];
  }

 private:
  static size_t SlotOf(PortCounter counter) {
    static constexpr auto kSlots = [] {
      std::array<uint8_t, kPortCounterInfo.size()> slots{};
      slots.fill(kKept.size());
      for (size_t i = 0; i < kKept.size(); ++i) {
        slots[static_cast<size_t>(kKept[i])] = static_cast<uint8_t>(i);
      }
      return slots;
    }();
    return kSlots[static_cast<size_t>(counter)];
  }

  std::array<uint64_t, kKept.size()> values_{};
};

}  // namespace verbsd::verbs
