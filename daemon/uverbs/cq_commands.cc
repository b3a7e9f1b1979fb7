#include "daemon/uverbs/session.h"
#include "verbs_shim/abi/own_commands.h"

namespace verbsd::daemon {
namespace {

constexpr size_t kMaxChannels = verbs::kMaxCqs;

void CheckSize(uint32_t entries) {
  if (entries == 0 || entries > verbs::kMaxCqe) {
    Refuse(EINVAL, "a CQ has from 1 to ", verbs::kMaxCqe, " entries");
  }
}

}  // namespace

void VerbsSession::CreateCompChannel(Exchange& exchange) {
  if (channels_.size() == kMaxChannels) Refuse(ENOMEM, "too many completion channels");
  const Pause pause(worker_);
  // A CQ keeps the pipe after the application has closed it, so the charge goes with the pipe.
  const auto charged = std::make_shared<std::pair<Charge, datapath::EventPipe>>(
      std::piecewise_construct, std::forward_as_tuple(client_.ChargeFor(Resource::kChannels)),
      std::forward_as_tuple(sizeof(ib_uverbs_comp_event_desc), pause->loop.timers(),
                            pause->carriers));
  std::shared_ptr<datapath::EventPipe> pipe(charged, &charged->second);
  const uint64_t inode = pipe->inode();
  exchange.owned_fds.push_back(pipe->TakeReadEnd());
  exchange.Respond(ib_uverbs_create_comp_channel_resp{});

  // There is no command to destroy one: the application closes its end.
  Channel& channel = channels_[inode];
  channel.closed.emplace(loop_, pipe->write_end(), 0, [this, inode] {
    const Pause while_erasing(worker_);
    channels_.erase(inode);
  });
  channel.pipe = std::move(pipe);
}

void VerbsSession::CreateCq(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_create_cq>();
  exchange.Respond(AddCq(exchange, {.user_handle = command.user_handle,
                                    .cqe = command.cqe,
                                    .comp_vector = command.comp_vector,
                                    .comp_channel = command.comp_channel}));
  exchange.Respond(abi::ProviderRing{});
}

void VerbsSession::CreateCqEx(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_ex_create_cq>();
  if (command.comp_mask != 0) Refuse(EINVAL, "unknown comp_mask");
  if (command.flags != 0) Refuse(EOPNOTSUPP, "a CQ cannot ignore overrun");
  RespondExtended(exchange, ib_uverbs_ex_create_cq_resp{.base = AddCq(exchange, command)});
  exchange.Respond(abi::ProviderRing{});
}

ib_uverbs_create_cq_resp VerbsSession::AddCq(Exchange& exchange,
                                             const ib_uverbs_ex_create_cq& command) {
  CheckSize(command.cqe);
  if (command.comp_vector != 0) Refuse(EINVAL, "the device has one completion vector");
  std::shared_ptr<datapath::EventPipe> channel;
  if (command.comp_channel >= 0) {
    const auto found = channels_.find(exchange.request.argument);
    if (found == channels_.end()) Refuse(EBADF, "the completion channel is not of this context");
    channel = found->second.pipe;
  }
  const Pause pause(worker_);
  const auto owned = std::make_shared<Cq>(
      pause, std::make_unique<datapath::Cq>(context_.Get(pause), command.user_handle, command.cqe,
                                            std::move(channel), settings_.adaptive_moderation));
  const datapath::Cq& cq = owned->Get(pause);
  DescribeRings(exchange, cq.block(), {cq.layout()});
  return {.cq_handle = cqs_.Add(owned), .cqe = cq.layout().slots - 1};
}

void VerbsSession::ResizeCq(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_resize_cq>();
  CheckSize(command.cqe);
  const Pause pause(worker_);
  datapath::Cq& cq = cqs_.Get(command.cq_handle)->Get(pause);
  // A program that has posted WRs expects their completions to count against the new size.
  CatchUp(pause, std::nullopt);
  cq.Resize(command.cqe);
  DescribeRings(exchange, cq.block(), {cq.layout()});
  exchange.Respond(ib_uverbs_resize_cq_resp{.cqe = cq.layout().slots - 1});
  exchange.Respond(abi::ProviderRing{});
}

void VerbsSession::ModifyCq(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_ex_modify_cq>();
  if (command.attr_mask != IBV_CQ_ATTR_MODERATE) Refuse(EINVAL, "only moderation can be modified");
  const Pause pause(worker_);
  datapath::Cq& cq = cqs_.Get(command.cq_handle)->Get(pause);
  cq.Moderate({command.attr.cq_count, std::chrono::microseconds(command.attr.cq_period)});
}

void VerbsSession::EnableTimestamps(Exchange& exchange) {
  const uint32_t handle = exchange.Read<abi::EnableTimestamps>().cq_handle;
  const Pause pause(worker_);
  cqs_.Get(handle)->Get(pause).EnableTimestamps();
}

void VerbsSession::DestroyCq(Exchange& exchange) {
  const uint32_t handle = exchange.Read<ib_uverbs_destroy_cq>().cq_handle;
  const Pause pause(worker_);
  datapath::Cq& cq = cqs_.GetUnused(handle).Get(pause);
  exchange.Respond(ib_uverbs_destroy_cq_resp{
      .comp_events_reported = cq.RetireCompletionEvents(),
      .async_events_reported = context_.Get(pause).RetireEvents(cq.async_events())});
  cqs_.Remove(handle);
}

}  // namespace verbsd::daemon
