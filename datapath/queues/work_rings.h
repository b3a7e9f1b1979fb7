#pragma once

#include <cstdint>
#include <optional>

#include "datapath/queues/context.h"
#include "protocol/verbs/queues.h"
#include "verbs_shim/abi/rings.h"

// The daemon's ends of the rings that an application posts to.
namespace verbsd::datapath {

// A ring with at least that many slots, of whole cache lines.
abi::RingLayout LayOutRing(uint32_t entries, size_t entry_size, size_t offset = 0);
abi::RingLayout LayOutReceiveRing(uint32_t entries, uint32_t sges, size_t offset = 0);

// The daemon's own indices into a ring that the application produces for.
class RingReader {
 public:
  RingReader(Context& context, const abi::RingView& ring) : context_(&context), ring_(ring) {}

  const abi::RingView& ring() const { return ring_; }
  // The producer index was impossible. The ring reads as empty until it is discarded.
  bool corrupt() const { return corrupt_; }
  uint32_t fetched() const { return fetched_; }
  uint32_t unreleased() const { return fetched_ - released_; }
  // All that it has seen posted is released.
  bool is_idle() const { return released_ == posted_; }

  // Entries posted and not fetched, by a fresh look at the producer index.
  uint32_t Available();
  // The next entry, or null.
  const uint8_t* Fetch();
  // The same in two steps.
  const uint8_t* Peek();
  void Pop() { ++fetched_; }
  void Release() { ring_.header().consumer.store(++released_, std::memory_order_release); }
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

  bool Fetch(verbs::SendRequest& out) override;
  // The same in two steps. If there is nothing, the next post rings the doorbell.
  bool Peek(verbs::SendRequest& out);
  void Pop() { reader_.Pop(); }
  // Whether one of the oldest requests that have not completed names this region or window.
  bool HasRequestUsing(verbs::MemoryKey key);
  // While it is closed, Fetch finds nothing.
  void set_closed(bool closed) { closed_ = closed; }
  void Release() override { reader_.Release(); }
  void Discard() override { reader_.Discard(); }
  uint32_t depth() const override { return reader_.ring().slots(); }

  bool corrupt() const { return reader_.corrupt(); }
  const RingReader& reader() const { return reader_; }
  void PublishState(ibv_qp_state state) { reader_.ring().header().qp_state.store(state); }

 private:
  ibv_wc_status Decode(const abi::SendEntry& entry, Bytes tail, verbs::SendRequest& out);
  void DecodeTarget(const abi::SendEntry& entry, verbs::SendRequest& out);

  Context& context_;
  RingReader reader_;
  ibv_qp_type type_;
  uint32_t opcodes_;
  bool closed_ = false;
  std::optional<wire::Flow> datagram_flow_;
};

class ReceiveRing final : public verbs::ReceiveQueue {
 public:
  ReceiveRing(Context& context, const abi::RingView& ring)
      : context_(&context), reader_(context, ring) {}

  bool Fetch(verbs::ReceiveRequest& out) override;
  void Discard() override { reader_.Discard(); }

  RingReader& reader() { return reader_; }

 private:
  Context* context_;
  RingReader reader_;
};

}  // namespace verbsd::datapath
