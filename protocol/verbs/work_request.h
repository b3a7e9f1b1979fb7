#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <span>

#include "protocol/bytes.h"
#include "protocol/verbs/limits.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::verbs {

using wire::MemoryKey;

// The values are those of ibv_wr_opcode, whose older versions lack FLUSH.
enum class Operation : uint8_t {
  kWrite = IBV_WR_RDMA_WRITE,
  kWriteWithImmediate = IBV_WR_RDMA_WRITE_WITH_IMM,
  kSend = IBV_WR_SEND,
  kSendWithImmediate = IBV_WR_SEND_WITH_IMM,
  kRead = IBV_WR_RDMA_READ,
  kCompareSwap = IBV_WR_ATOMIC_CMP_AND_SWP,
  kFetchAdd = IBV_WR_ATOMIC_FETCH_AND_ADD,
  kLocalInvalidate = IBV_WR_LOCAL_INV,
  kBindWindow = IBV_WR_BIND_MW,
  kSendWithInvalidate = IBV_WR_SEND_WITH_INV,
  kFlush = 14,
  kAtomicWrite = IBV_WR_ATOMIC_WRITE,
};

inline constexpr unsigned kAccessFlushGlobal = 1 << 8;
inline constexpr unsigned kAccessFlushPersistent = 1 << 9;

struct WindowBinding {
  MemoryKey window_key;
  MemoryKey new_key;
  MemoryKey region_key;
  uint32_t access;
  uint64_t address;
  uint64_t length;
};

struct RemoteAccess {
  uint64_t address;
  MemoryKey rkey;
  uint32_t flush_type : 4;
  uint32_t flush_level : 4;
  uint32_t srq : 24;  // XRC names one of the peer's SRQs in every request.
  uint64_t compare_or_add;
  uint64_t swap;
};

struct DatagramTarget {
  const wire::Flow* flow;  // Valid until the next request is fetched. Null if the GID is gone.
  wire::QpNumber qp;
  uint32_t qkey;
};

struct SendRequest {
  uint64_t wr_id = 0;
  Operation operation = Operation::kSend;
  uint8_t flags = 0;                      // ibv_send_flags
  uint16_t sequence = 0;                  // The QP numbers what it fetches, to assert the order.
  ibv_wc_status status = IBV_WC_SUCCESS;  // A WR that has failed still completes in order.
  uint32_t length = 0;
  uint32_t immediate_or_key = 0;  // Immediate data in network order, or the key to invalidate.
  union {
    RemoteAccess remote{};
    WindowBinding bind;
    DatagramTarget datagram;
  };

  // Both lie in the application's ring, so they can change: copy an entry, then check it.
  std::span<const ibv_sge> sges;
  Bytes inline_data;

  MemoryKey key_to_invalidate() const { return MemoryKey{immediate_or_key}; }
  bool is_send() const {
    return operation == Operation::kSend || operation == Operation::kSendWithImmediate ||
           operation == Operation::kSendWithInvalidate;
  }
  bool is_write() const {
    return operation == Operation::kWrite || operation == Operation::kWriteWithImmediate;
  }
  bool consumes_receive() const { return is_send() || operation == Operation::kWriteWithImmediate; }
  bool is_atomic() const {
    return operation == Operation::kCompareSwap || operation == Operation::kFetchAdd;
  }
  // A local operation sends no packet.
  bool is_local() const {
    return operation == Operation::kLocalInvalidate || operation == Operation::kBindWindow;
  }
  // These operations need an explicit response, which an ACK cannot replace.
  bool awaits_response() const { return !is_send() && !is_write() && !is_local(); }
};

struct ReceiveRequest {
  uint64_t wr_id = 0;
  uint32_t sge_count = 0;
  std::array<ibv_sge, kMaxSge> sge_storage;

  std::span<const ibv_sge> sges() const { return {sge_storage.data(), sge_count}; }
};

}  // namespace verbsd::verbs
