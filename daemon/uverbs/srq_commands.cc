#include "daemon/uverbs/session.h"

namespace verbsd::daemon {
namespace {

void CheckDepth(uint32_t max_wr) {
  if (max_wr == 0 || max_wr > verbs::kMaxQueueDepth) {
    Refuse(EINVAL, "an SRQ has from 1 to ", verbs::kMaxQueueDepth, " entries");
  }
}

}  // namespace

void VerbsSession::CreateSrq(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_create_srq>();
  CheckDepth(command.max_wr);
  if (command.max_sge > verbs::kMaxSge) Refuse(EINVAL, "too many scatter entries");
  const auto srq = std::make_shared<Srq>();
  srq->pd = pds_.Get(command.pd_handle);
  const Pause pause(worker_);
  srq->queue = {pause, std::make_unique<datapath::Srq>(context_.Get(pause), command.user_handle,
                                                       srq->pd->domain, command.max_wr,
                                                       std::max(command.max_sge, 1U))};
  const datapath::Srq& queue = srq->queue.Get(pause);
  DescribeRings(exchange, queue.block(), {queue.layout()});
  exchange.Respond(ib_uverbs_create_srq_resp{
      .srq_handle = srqs_.Add(srq), .max_wr = queue.layout().slots, .max_sge = queue.max_sge()});
  exchange.Respond(abi::ProviderRing{});
  exchange.Respond(uint64_t{0});  // The provider's SRQ number, which only XRC uses.
}

void VerbsSession::ModifySrq(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_modify_srq>();
  const Pause pause(worker_);
  datapath::Srq& queue = srqs_.Get(command.srq_handle)->queue.Get(pause);
  const bool resize = (command.attr_mask & IBV_SRQ_MAX_WR) != 0;
  const bool arm = (command.attr_mask & IBV_SRQ_LIMIT) != 0;
  if (command.attr_mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) Refuse(EINVAL, "unknown attributes");
  if (resize) CheckDepth(command.max_wr);

  if ((arm ? command.srq_limit : queue.limit()) >
      (resize ? command.max_wr : queue.layout().slots)) {
    Refuse(EINVAL, "the limit is above the SRQ's size");
  }
  if (resize) {
    queue.Resize(command.max_wr);
    DescribeRings(exchange, queue.block(), {queue.layout()});
  }
  if (arm) queue.SetLimit(command.srq_limit);
}

void VerbsSession::QuerySrq(Exchange& exchange) {
  const Srq& srq = *srqs_.Get(exchange.Read<ib_uverbs_query_srq>().srq_handle);
  const Pause pause(worker_);
  const datapath::Srq& queue = srq.queue.Get(pause);
  exchange.Respond(ib_uverbs_query_srq_resp{
      .max_wr = queue.layout().slots, .max_sge = queue.max_sge(), .srq_limit = queue.limit()});
}

void VerbsSession::DestroySrq(Exchange& exchange) {
  const uint32_t handle = exchange.Read<ib_uverbs_destroy_srq>().srq_handle;
  const Pause pause(worker_);
  const Srq& srq = srqs_.GetUnused(handle);
  if (srq.xrcd) context_.Get(pause).RefuseIfStalled();  // A target QP may be writing for it.
  const datapath::Srq& queue = srq.queue.Get(pause);
  const uint32_t events = context_.Get(pause).RetireEvents(queue.events());
  srqs_.Remove(handle);
  exchange.Respond(ib_uverbs_destroy_srq_resp{.events_reported = events});
}

}  // namespace verbsd::daemon
