#pragma once

#include <rte_mbuf.h>

#include "protocol/wire/bytes.h"

namespace verbsd::datapath {

// Our packets are always in one segment.
inline MutableBytes BytesOf(rte_mbuf* packet) {
  return {rte_pktmbuf_mtod(packet, uint8_t*), packet->data_len};
}

}  // namespace verbsd::datapath
