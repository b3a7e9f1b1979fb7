#include "datapath/link/link.h"

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

void LinkQueue::DeliverFrames(std::span<rte_mbuf*> frames) {
  for (rte_mbuf* frame : frames) {
    // Some drivers use less of a buffer than there is, and chain the rest.
    if (rte_pktmbuf_linearize(frame) != 0) {
      Count(PortCounter::kDropBadLength);
      continue;
    }
    const uint64_t sum = frame->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK;
    client().OnFrame(BytesOf(frame), sum == RTE_MBUF_F_RX_L4_CKSUM_GOOD);
  }
  Free(frames);
}

void LinkQueue::Discard(std::span<rte_mbuf*> frames) {
  Count(PortCounter::kDropTxFailed, frames.size());
  Free(frames);
}

}  // namespace verbsd::datapath
