#include "datapath/queues/srq.h"

#include "protocol/failure.h"

namespace verbsd::datapath {

Srq::Srq(Context& context, uint64_t user_handle, uint32_t pd, uint32_t max_wr, uint32_t max_sge)
    : context_(context),
      events_{user_handle},
      pd_(pd),
      max_sge_(max_sge),
      layout_(LayOutReceiveRing(max_wr, max_sge)),
      block_(std::make_unique<Arena::Block>(context.arena(), layout_.size())),
      ring_(context, {block_->data(), layout_}) {}

bool Srq::Fetch(verbs::ReceiveRequest& out) {
  if (!ring_.Fetch(out)) {
    if (ring_.reader().corrupt() && !std::exchange(failed_, true)) {
      context_.RaiseAsyncEvent(events_, IBV_EVENT_SRQ_ERR);
    }
    return false;
  }
  if (limit_ != 0 && ring_.reader().Available() < limit_) {
    limit_ = 0;
    context_.RaiseAsyncEvent(events_, IBV_EVENT_SRQ_LIMIT_REACHED);
  }
  return true;
}

void Srq::Resize(uint32_t max_wr) {
  const uint32_t posted = ring_.reader().Available();
  if (posted > max_wr) Refuse(EINVAL, "the SRQ holds more receives than that");
  const abi::RingLayout layout = LayOutReceiveRing(max_wr, max_sge_);
  auto block = std::make_unique<Arena::Block>(context_.arena(), layout.size());
  const abi::RingView ring(block->data(), layout);
  for (uint32_t i = 0; i < posted; ++i) {
    std::memcpy(ring.At<uint8_t>(i), ring_.reader().Fetch(), layout.stride);
  }
  ring.header().producer.store(posted);

  layout_ = layout;
  block_ = std::move(block);
  ring_ = ReceiveRing(context_, ring);
}

}  // namespace verbsd::datapath
