#pragma once

#include <cstdint>
#include <memory>

#include "datapath/queues/context.h"
#include "datapath/queues/work_rings.h"

namespace verbsd::datapath {

class Srq final : public verbs::ReceiveQueue {
 public:
  Srq(Context& context, uint64_t user_handle, uint32_t pd, uint32_t max_wr, uint32_t max_sge);

  bool Fetch(verbs::ReceiveRequest& out) override;
  void Discard() override { ring_.Discard(); }

  // Moves the posted work requests to a new ring. Refuses if they would not fit.
  void Resize(uint32_t max_wr);
  // Arms an event for when fewer than `limit` receives are left. Zero disarms it.
  void SetLimit(uint32_t limit) { limit_ = limit; }

  Context& context() const { return context_; }
  uint32_t pd() const { return pd_; }
  uint32_t limit() const { return limit_; }
  uint32_t max_sge() const { return max_sge_; }
  const abi::RingLayout& layout() const { return layout_; }
  const Arena::Block& block() const { return *block_; }
  const RingReader& receives() const { return ring_.reader(); }
  const EventSource& events() const { return events_; }

 private:
  Context& context_;
  EventSource events_;
  uint32_t pd_;
  uint32_t max_sge_;
  uint32_t limit_ = 0;
  bool failed_ = false;
  abi::RingLayout layout_;
  std::unique_ptr<Arena::Block> block_;
  ReceiveRing ring_;
};

}  // namespace verbsd::datapath
