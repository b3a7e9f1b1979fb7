#pragma once

#include <cstdint>
#include <optional>

#include "datapath/queues/context.h"
#include "protocol/assert.h"
#include "protocol/verbs/queues.h"
#include "verbs_shim/abi/rings.h"

// These are the consumer's ends of the rings that an application posts work requests (WRs) to.
namespace verbsd::datapath {

// Lays out a ring with at least `entries` slots, each a whole number of cache lines.
abi::RingLayout LayOutRing(uint32_t entries, size_t entry_size, size_t offset = 0);
abi::RingLayout LayOutReceiveRing(uint32_t entries, uint32_t sges, size_t offset = 0);

// Keeps the daemon's own indices into a ring, since the application can overwrite the shared ones.
// An entry is posted, then fetched, and then released, which frees its slot.
class RingReader {
 public:
  RingReader(Context& context, const abi::RingView& ring) : context_(&context), ring_(ring) {}

  Context& context() const { return *context_; }
  const abi::RingView& ring() const { return ring_; }
  // After an impossible producer index, the ring reads as empty until Discard.
  bool corrupt() const { return corrupt_; }
  uint32_t posted() const { return posted_; }
  uint32_t fetched() const { return fetched_; }
  uint32_t released() const { return released_; }
  uint32_t unreleased() const { return fetched_ - released_; }
  // Returns whether every entry that it has seen posted has been released.
  bool is_idle() const { return released_ == posted_; }

  // Returns how many slots are in use. This is only for show, so the index is not checked.
  uint32_t Depth() const {
    return std::min(ring_.header().producer.load() - released_, ring_.slots());
  }

  // Reads the producer index, and returns how many entries are posted and not fetched.
  uint32_t Available();
  // Fetch is Peek and then Pop. Both Fetch and Peek return the next entry, or null.
  const uint8_t* Fetch();
  const uint8_t* Peek();
  void Pop() {
    VERBSD_ASSERT(fetched_ != posted_);
    ++fetched_;
  }
  void Release() {
    VERBSD_ASSERT(released_ != fetched_);
    ring_.header().consumer.store(++released_, std::memory_order_release);
  }
  void Discard();

 private:
  Context* context_;
  abi::RingView ring_;
  uint32_t posted_ = 0;
  uint32_t fetched_ = 0;
  uint32_t released_ = 0;
  bool corrupt_ = false;
};

class SendRing final : public verbs::SendQueue {
 public:
  SendRing(Context& context, const abi::RingView& ring, ibv_qp_type type, uint32_t opcodes);

  bool Peek(verbs::SendRequest& out) override;
  void Pop() override;
  // Returns whether one of the oldest uncompleted WRs uses this memory region or window.
  bool HasRequestUsing(verbs::MemoryKey key);
  void Release() override { reader_.Release(); }
  void Discard() override { reader_.Discard(); }
  uint32_t depth() const override { return reader_.ring().slots(); }

  const RingReader& reader() const { return reader_; }
  void PublishState(ibv_qp_state state) { reader_.ring().header().qp_state.store(state); }

 private:
  ibv_wc_status Decode(const abi::SendEntry& entry, Bytes tail, verbs::SendRequest& out);
  void DecodeTarget(const abi::SendEntry& entry, verbs::SendRequest& out);

  RingReader reader_;
  ibv_qp_type type_;
  uint32_t opcodes_;
  bool peeked_is_bad_ = false;
  std::optional<wire::Flow> datagram_flow_;
};

class ReceiveRing final : public verbs::ReceiveQueue {
 public:
  ReceiveRing(Context& context, const abi::RingView& ring) : reader_(context, ring) {}

  bool Fetch(verbs::ReceiveRequest& out) override;
  void Discard() override { reader_.Discard(); }

  RingReader& reader() { return reader_; }
  const RingReader& reader() const { return reader_; }

 private:
  RingReader reader_;
};

}  // namespace verbsd::datapath
