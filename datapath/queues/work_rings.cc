#include "datapath/queues/work_rings.h"

namespace verbsd::datapath {
namespace {

using verbs::MemoryKey;
using verbs::Operation;

// Copies a header out of the ring. The application can change the slot at any time, so the fence
// keeps the compiler from reading a field there again.
template <typename Entry>
Entry CopyFromRing(Bytes& slot) {
  const auto entry = Take<Entry>(slot);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return entry;
}

}  // namespace

abi::RingLayout LayOutRing(uint32_t entries, size_t entry_size, size_t offset) {
  const size_t lines = (entry_size + abi::kCacheLine - 1) / abi::kCacheLine;
  return {static_cast<uint32_t>(offset), std::bit_ceil(entries),
          static_cast<uint32_t>(lines * abi::kCacheLine)};
}

abi::RingLayout LayOutReceiveRing(uint32_t entries, uint32_t sges, size_t offset) {
  return LayOutRing(entries, sizeof(abi::ReceiveEntry) + sges * sizeof(ibv_sge), offset);
}

uint32_t RingReader::Available() {
  if (corrupt_) return 0;
  const uint32_t posted = ring_.header().producer.load();
  if (posted - released_ > ring_.slots() || posted - released_ < fetched_ - released_) {
    corrupt_ = true;
    posted_ = fetched_;
    context_->Count(DeviceCounter::kCorruptRings);
    context_->incidents().File({.kind = Incident::Kind::kQp,
                                .cause = Cause::kMisuse,
                                .process = context_->client(),
                                .finding = "a work queue's producer index is impossible"});
    return 0;
  }
  if (std::exchange(posted_, posted) != posted) context_->memory().ForgetReadAhead();
  return posted_ - fetched_;
}

const uint8_t* RingReader::Peek() {
  if (fetched_ == posted_ && Available() == 0) return nullptr;
  return ring_.At<const uint8_t>(fetched_);
}

const uint8_t* RingReader::Fetch() {
  const uint8_t* next = Peek();
  if (next != nullptr) Pop();
  return next;
}

void RingReader::Discard() {
  corrupt_ = false;
  posted_ = fetched_ = released_ = ring_.header().producer.load();
  ring_.header().consumer.store(released_);
}

SendRing::SendRing(Context& context, const abi::RingView& ring, ibv_qp_type type, uint32_t opcodes)
    : reader_(context, ring), type_(type), opcodes_(opcodes) {
  ring.header().notify.store(1);
}

void SendRing::Pop() {
  reader_.Pop();
  if (peeked_is_bad_) reader_.context().Count(DeviceCounter::kBadWorkRequests);
}

bool SendRing::Peek(verbs::SendRequest& out) {
  const uint8_t* next = reader_.Peek();
  if (next == nullptr) {
    // Ask for a doorbell, then look again: a post may have slipped in between.
    std::atomic<uint32_t>& notify = reader_.ring().header().notify;
    if (notify.load() == 0) notify.store(1);
    next = reader_.Peek();
    if (next == nullptr) return false;
  }
  Bytes slot(next, reader_.ring().stride());
  const auto entry = CopyFromRing<abi::SendEntry>(slot);
  out = {.wr_id = entry.wr_id, .flags = entry.flags, .immediate_or_key = entry.immediate_or_key};
  out.status = Decode(entry, slot, out);
  peeked_is_bad_ = out.status != IBV_WC_SUCCESS;
  return true;
}

bool SendRing::HasRequestUsing(MemoryKey key) {
  // A program cannot expect a work request any deeper in the queue to have been sent already.
  constexpr uint32_t kMaxExamined = 1024;
  const auto matches = [key](uint32_t other) {
    return verbs::KeyTable::IsSameKey(key, MemoryKey{other});
  };
  const uint32_t oldest = reader_.fetched() - reader_.unreleased();
  const uint32_t count = std::min(reader_.unreleased() + reader_.Available(), kMaxExamined);
  for (uint32_t i = 0; i < count; ++i) {
    Bytes slot(reader_.ring().At<const uint8_t>(oldest + i), reader_.ring().stride());
    const auto entry = CopyFromRing<abi::SendEntry>(slot);
    if (entry.opcode == IBV_WR_BIND_MW) {
      if (matches(entry.bind.region_key) || matches(entry.bind.window_key)) return true;
    } else if (entry.opcode == IBV_WR_LOCAL_INV) {
      if (matches(entry.immediate_or_key)) return true;
    } else if (!(entry.flags & IBV_SEND_INLINE)) {
      const std::span sges(reinterpret_cast<const ibv_sge*>(slot.data()),
                           std::min<size_t>(entry.count, slot.size() / sizeof(ibv_sge)));
      if (std::ranges::any_of(sges, matches, &ibv_sge::lkey)) return true;
    }
  }
  return false;
}

ibv_wc_status SendRing::Decode(const abi::SendEntry& entry, Bytes tail, verbs::SendRequest& out) {
  if (!abi::HasOpcode(opcodes_, entry.opcode)) return IBV_WC_LOC_QP_OP_ERR;
  out.operation = static_cast<Operation>(entry.opcode);
  DecodeTarget(entry, out);

  uint64_t length = 0;
  if (out.operation == Operation::kFlush) {
    length = entry.remote.compare_or_add;
  } else if (entry.flags & IBV_SEND_INLINE) {
    if (!abi::SendsData(entry.opcode) || entry.count > tail.size()) return IBV_WC_LOC_QP_OP_ERR;
    out.inline_data = tail.first(entry.count);
    length = entry.count;
  } else {
    if (entry.count > tail.size() / sizeof(ibv_sge)) return IBV_WC_LOC_QP_OP_ERR;
    out.sges = {reinterpret_cast<const ibv_sge*>(tail.data()), entry.count};
    for (const ibv_sge& sge : out.sges) length += sge.length;
  }

  if (length > verbs::kMaxMessageSize) return IBV_WC_LOC_LEN_ERR;
  out.length = static_cast<uint32_t>(length);
  if (out.is_atomic() || out.operation == Operation::kAtomicWrite) {
    if (length < sizeof(uint64_t)) return IBV_WC_LOC_LEN_ERR;
    out.length = sizeof(uint64_t);
  }
  return IBV_WC_SUCCESS;
}

void SendRing::DecodeTarget(const abi::SendEntry& entry, verbs::SendRequest& out) {
  if (type_ == IBV_QPT_UD) {
    datagram_flow_ = reader_.context().device().interface.state().FlowTo(entry.datagram.address);
    out.datagram = {datagram_flow_ ? &*datagram_flow_ : nullptr, wire::QpNumber{entry.datagram.qp},
                    entry.datagram.qkey};
  } else if (out.operation == Operation::kBindWindow) {
    const auto& bind = entry.bind;
    out.bind = {MemoryKey{bind.window_key},
                MemoryKey{bind.new_key},
                MemoryKey{bind.region_key},
                bind.access,
                bind.address,
                bind.length};
  } else {
    const auto& remote = entry.remote;
    out.remote = {remote.address, MemoryKey{remote.rkey}, remote.flush_type, remote.flush_level,
                  remote.srq,     remote.compare_or_add,  remote.swap};
  }
}

bool ReceiveRing::Fetch(verbs::ReceiveRequest& out) {
  const uint8_t* next = reader_.Fetch();
  if (next == nullptr) return false;
  Bytes slot(next, reader_.ring().stride());
  const auto entry = CopyFromRing<abi::ReceiveEntry>(slot);
  out.wr_id = entry.wr_id;
  out.sge_count = entry.count;
  if (entry.count > std::min<size_t>(slot.size() / sizeof(ibv_sge), verbs::kMaxSge)) {
    // With no SGEs, the work request completes with a length error.
    reader_.context().Count(DeviceCounter::kBadWorkRequests);
    out.sge_count = 0;
  }
  std::memcpy(out.sge_storage.data(), slot.data(), out.sge_count * sizeof(ibv_sge));
  reader_.Release();
  return true;
}

}  // namespace verbsd::datapath
