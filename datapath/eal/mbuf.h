#pragma once

#include <rte_mbuf.h>
#include <rte_ring.h>

#include <span>

#include "datapath/os/thread_sanitizer.h"
#include "protocol/bytes.h"

namespace verbsd::datapath {

// Our packets are always in one segment.
inline MutableBytes BytesOf(rte_mbuf* packet) {
  return {rte_pktmbuf_mtod(packet, uint8_t*), packet->data_len};
}

// Null if no buffer is free, or the bytes do not fit one.
inline rte_mbuf* CopyToBuffer(rte_mempool* pool, Bytes bytes) {
  if (RTE_PKTMBUF_HEADROOM + bytes.size() > rte_pktmbuf_data_room_size(pool)) return nullptr;
  rte_mbuf* packet = rte_pktmbuf_alloc(pool);
  if (packet == nullptr) return nullptr;
  packet->pkt_len = packet->data_len = static_cast<uint16_t>(bytes.size());
  std::memcpy(BytesOf(packet).data(), bytes.data(), bytes.size());
  return packet;
}

inline void Free(std::span<rte_mbuf*> packets) {
  rte_pktmbuf_free_bulk(packets.data(), static_cast<unsigned>(packets.size()));
}

// Passes packets to another thread. Returns those that did not fit.
VERBSD_ORDERS_ITSELF inline std::span<rte_mbuf*> Enqueue(rte_ring* ring,
                                                         std::span<rte_mbuf*> packets) {
  AnnotateRelease(ring);
  return packets.subspan(rte_ring_enqueue_burst(ring, reinterpret_cast<void**>(packets.data()),
                                                static_cast<unsigned>(packets.size()), nullptr));
}

// For the ring's one consumer. Returns the part of `room` that it filled.
VERBSD_ORDERS_ITSELF inline std::span<rte_mbuf*> Dequeue(rte_ring* ring,
                                                         std::span<rte_mbuf*> room) {
  const unsigned count = rte_ring_sc_dequeue_burst(ring, reinterpret_cast<void**>(room.data()),
                                                   static_cast<unsigned>(room.size()), nullptr);
  if (count != 0) AnnotateAcquire(ring);
  return room.first(count);
}

}  // namespace verbsd::datapath
