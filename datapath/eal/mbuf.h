#pragma once

#include <rte_mbuf.h>
#include <rte_ring.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "datapath/os/thread_sanitizer.h"
#include "protocol/bytes.h"

namespace verbsd::datapath {

// Our packets are always in one segment.
inline MutableBytes BytesOf(rte_mbuf* packet) {
  return {rte_pktmbuf_mtod(packet, uint8_t*), packet->data_len};
}

// Returns null if no buffer is free, or the bytes do not fit one.
inline rte_mbuf* CopyToBuffer(rte_mempool* pool, Bytes head, Bytes rest = {}) {
  const size_t size = head.size() + rest.size();
  if (RTE_PKTMBUF_HEADROOM + size > rte_pktmbuf_data_room_size(pool)) return nullptr;
  rte_mbuf* packet = rte_pktmbuf_alloc(pool);
  if (packet == nullptr) return nullptr;
  packet->pkt_len = packet->data_len = static_cast<uint16_t>(size);
  std::ranges::copy(rest, std::ranges::copy(head, BytesOf(packet).begin()).out);
  return packet;
}

inline void Free(std::span<rte_mbuf*> packets) {
  rte_pktmbuf_free_bulk(packets.data(), static_cast<unsigned>(packets.size()));
}

// Makes a ring with one consumer. `name` must be unique, and `purpose` is for the error message.
inline rte_ring* CreateRing(const std::string& name, unsigned size, const std::string& purpose) {
  rte_ring* ring = rte_ring_create(name.c_str(), size, SOCKET_ID_ANY, RING_F_SC_DEQ);
  if (ring == nullptr) throw std::runtime_error("DPDK has no memory for " + purpose);
  return ring;
}

// Passes packets to another thread. Returns those that did not fit.
VERBSD_NO_SANITIZE_THREAD inline std::span<rte_mbuf*> Enqueue(rte_ring* ring,
                                                              std::span<rte_mbuf*> packets) {
  AnnotateRelease(ring);
  return packets.subspan(rte_ring_enqueue_burst(ring, reinterpret_cast<void**>(packets.data()),
                                                static_cast<unsigned>(packets.size()), nullptr));
}

// Only the ring's one consumer may call this. It returns the part of `room` that it filled.
VERBSD_NO_SANITIZE_THREAD inline std::span<rte_mbuf*> Dequeue(rte_ring* ring,
                                                              std::span<rte_mbuf*> room) {
  const unsigned count = rte_ring_sc_dequeue_burst(ring, reinterpret_cast<void**>(room.data()),
                                                   static_cast<unsigned>(room.size()), nullptr);
  if (count != 0) AnnotateAcquire(ring);
  return room.first(count);
}

}  // namespace verbsd::datapath
