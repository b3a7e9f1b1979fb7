#include "daemon/uverbs/attributes.h"
#include "daemon/uverbs/session.h"
#include "datapath/os/posix.h"
#include "protocol/verbs/qp_attributes.h"

namespace verbsd::daemon {
namespace {

ibv_qp_cap CheckedCapacity(const ib_uverbs_ex_create_qp& command) {
  const bool receives = !command.is_srq && command.qp_type != IBV_QPT_XRC_SEND;
  const ibv_qp_cap capacity{.max_send_wr = command.max_send_wr,
                            .max_recv_wr = receives ? command.max_recv_wr : 0,
                            .max_send_sge = std::max(command.max_send_sge, 1U),
                            .max_recv_sge = receives ? std::max(command.max_recv_sge, 1U) : 0,
                            .max_inline_data = command.max_inline_data};
  if (std::max(capacity.max_send_wr, capacity.max_recv_wr) > verbs::kMaxQueueDepth ||
      std::max(capacity.max_send_sge, capacity.max_recv_sge) > verbs::kMaxSge ||
      capacity.max_inline_data > verbs::kMaxInlineData) {
    Refuse(EINVAL, "a QP has at most ", verbs::kMaxQueueDepth, " requests in a queue, ",
           verbs::kMaxSge, " entries in a list and ", verbs::kMaxInlineData, " inline bytes");
  }
  return capacity;
}

uint32_t OpcodesOf(const Device::Capabilities& device, uint8_t type) {
  if (type == IBV_QPT_XRC_RECV) Refuse(EINVAL, "an XRC target QP needs an XRC domain");
  if (type != IBV_QPT_XRC_SEND && (type < IBV_QPT_RC || type > IBV_QPT_UD)) {
    Refuse(EOPNOTSUPP, "a QP is of type RC, UC, UD or XRC");
  }
  const uint32_t opcodes =
      type == IBV_QPT_XRC_SEND
          ? device.xrc_opcodes
          : std::array{device.rc_opcodes, device.uc_opcodes, device.ud_opcodes}[type - IBV_QPT_RC];
  if (opcodes == 0) Refuse(EOPNOTSUPP, "iWARP has only RC QPs");
  return opcodes;
}

}  // namespace

// The number is random, so that an attacker cannot guess it, and must map to the paused worker.
wire::QpNumber VerbsSession::NewQpNumber(const Pause& pause) {
  constexpr int kTries = 1 << 16;
  for (int tried = 0; tried < kTries; ++tried) {
    const wire::QpNumber number{Random() & wire::kQpNumberMask};
    if (number > wire::kGeneralServicesQp && number != wire::kMulticastQp &&
        datapath::WorkerOfQp(number, pause->mailbox.worker_count()) == pause.worker().index() &&
        pause->scheduler.FindQp(number) == nullptr && !pause->roce.IsInTimeWait(number)) {
      return number;
    }
  }
  Refuse(ENOMEM, "no QP number is free");
}

// Apart from its `response` field, the older command is a prefix of the extended one.
void VerbsSession::CreateQp(Exchange& exchange) {
  const auto older = exchange.Read<ib_uverbs_create_qp>();
  ib_uverbs_ex_create_qp command{};
  std::ranges::copy(AsBytes(older).subspan(sizeof older.response), AsMutableBytes(command).begin());
  exchange.Respond(AddQp(exchange, command));
  exchange.Respond(std::array<abi::ProviderRing, 2>{});
}

void VerbsSession::CreateQpEx(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_ex_create_qp>();
  if (command.comp_mask != 0 || command.create_flags != 0) {
    Refuse(EOPNOTSUPP, "a QP takes no creation flags");
  }
  RespondExtended(exchange, ib_uverbs_ex_create_qp_resp{.base = AddQp(exchange, command)});
  exchange.Respond(std::array<abi::ProviderRing, 2>{});
}

ib_uverbs_create_qp_resp VerbsSession::AddQp(Exchange& exchange,
                                             const ib_uverbs_ex_create_qp& command) {
  const ibv_qp_cap wanted = CheckedCapacity(command);
  const uint32_t opcodes = OpcodesOf(device_.capabilities(), command.qp_type);
  const uint32_t handle = qps_.NextHandle();
  const auto qp = std::make_shared<Qp>();
  qp->pd = pds_.Get(command.pd_handle);
  qp->send_cq = cqs_.Get(command.send_cq_handle);
  if (command.qp_type != IBV_QPT_XRC_SEND) {
    qp->receive_cq = cqs_.Get(command.recv_cq_handle);
    if (command.is_srq) qp->srq = srqs_.Get(command.srq_handle);
  }
  if (qp->srq && qp->srq->xrcd) Refuse(EINVAL, "an XRC SRQ serves only XRC target QPs");

  const Pause pause(worker_);
  const datapath::Qp::Spec spec{
      .handle = handle,
      .number = NewQpNumber(pause),
      .user_handle = command.user_handle,
      .type = static_cast<ibv_qp_type>(command.qp_type),
      .pd = qp->pd->domain,
      .signal_all = command.sq_sig_all != 0,
      .capacity = wanted,
      .send_cq = &qp->send_cq->Get(pause),
      .receive_cq = qp->receive_cq ? &qp->receive_cq->Get(pause) : nullptr,
      .srq = qp->srq ? &qp->srq->queue.Get(pause) : nullptr,
      .opcodes = opcodes};
  qp->pair = {pause, device_.CreateQp(pause, context_.Get(pause), spec)};
  datapath::Qp& pair = qp->pair.Get(pause);
  GiveFaults(pair);
  exchange.reply.token = pair.spec().opcodes;
  const ibv_qp_cap& capacity = pair.spec().capacity;
  DescribeRings(exchange, pair.block(), pair.layouts());
  return {.qp_handle = qps_.Add(qp),
          .qpn = ToInteger(spec.number),
          .max_send_wr = capacity.max_send_wr,
          .max_recv_wr = capacity.max_recv_wr,
          .max_send_sge = capacity.max_send_sge,
          .max_recv_sge = capacity.max_recv_sge,
          .max_inline_data = capacity.max_inline_data};
}

datapath::Qp& VerbsSession::PairOf(const Pause& pause, uint32_t handle) const {
  if (handle < kFirstXrcTarget) return qps_.Get(handle)->pair.Get(pause);
  return xrc_targets_.Get(handle - kFirstXrcTarget)->handle.Get(pause).qp();
}

void VerbsSession::ModifyQp(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_modify_qp>();
  const ibv_qp_attr changes = FromAbi(command);
  // With a controlled Q_Key a program could pose as the connection manager (IBTA 3.5.3).
  constexpr uint32_t kControlledQkey = 1U << 31;
  if ((command.attr_mask & IBV_QP_QKEY) && (changes.qkey & kControlledQkey) && client_.uid != 0) {
    Refuse(EPERM, "a Q_Key with its top bit set is for root");
  }
  wire::Flow path;
  if (command.attr_mask & IBV_QP_AV) {
    path = ResolvePath(changes.ah_attr);
    if (path.destination.is_multicast()) Refuse(EINVAL, "only a UD QP can send to a group");
  }
  const Pause pause(worker_);
  datapath::Qp& pair = PairOf(pause, command.qp_handle);
  pause->scheduler.CatchUp(pair);
  try {
    pair.Modify(changes, command.attr_mask, path);
  } catch (const verbs::MissingAttributes& missing) {
    context_.Get(pause).ReportMisuse(abi::Finding::kAttributes,
                                     absl::StrCat("ibv_modify_qp: ", missing.reason(),
                                                  ": set each attribute, and its bit in the mask"));
    throw;
  }
}

void VerbsSession::QueryQp(Exchange& exchange) {
  const Pause pause(worker_);
  const datapath::Qp& pair = PairOf(pause, exchange.Read<ib_uverbs_query_qp>().qp_handle);
  ibv_qp_attr attributes = pair.state_machine().Query();
  attributes.cap = pair.spec().capacity;
  ib_uverbs_query_qp_resp response = ToAbi(attributes);
  response.sq_sig_all = pair.spec().signal_all;
  exchange.Respond(response);
}

void VerbsSession::DestroyQp(Exchange& exchange) {
  const uint32_t handle = exchange.Read<ib_uverbs_destroy_qp>().qp_handle;
  if (handle >= kFirstXrcTarget) return DestroyXrcTarget(exchange, handle - kFirstXrcTarget);
  if (!qps_.Get(handle)->groups.empty()) Refuse(EBUSY, "the QP is attached to a multicast group");
  const Pause pause(worker_);
  datapath::Qp& pair = qps_.GetUnused(handle).pair.Get(pause);
  pause->scheduler.CatchUp(pair);
  const uint32_t events = context_.Get(pause).RetireEvents(pair.events());
  qps_.Remove(handle);
  exchange.Respond(ib_uverbs_destroy_qp_resp{.events_reported = events});
}

}  // namespace verbsd::daemon
