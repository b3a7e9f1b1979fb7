#include <cstdio>

#include "verbs_shim/verbs/command.h"

// What the checker learns from commands, and changes in their responses. A queue is reported to be
// just as large as was asked for, so a program that uses all it is granted gets no finding.
namespace verbsd::shim {
namespace {

using QueueKind = CheckedQueue::Kind;

// Both responses have these five fields.
void GrantAsAsked(const CheckedQp& qp, auto& response) {
  response.max_send_wr = qp.sends.spec().depth;
  response.max_send_sge = qp.sends.spec().max_sge;
  response.max_inline_data = qp.sends.spec().max_inline_data;
  response.max_recv_wr = qp.receives.spec().depth;
  response.max_recv_sge = qp.receives.spec().max_sge;
}

}  // namespace

// The command has succeeded, and the shim's own tables have been updated.
void Device::Check(Command& command) {
  switch (command.code()) {
    case IB_USER_VERBS_CMD_CREATE_CQ:
    case IB_USER_VERBS_EX_CMD_CREATE_CQ | kExtended:
      return command.ChangeResponse<ib_uverbs_create_cq_resp>([&](auto& response) {
        Cq& cq = *cqs_.Get(response.cq_handle);
        response.cqe = command.extended_body<ib_uverbs_ex_create_cq>().cqe;
        cq.checked.reset(new CheckedCq(cq.object, response.cqe));
        cq.checker = checker_.get();
      });
    case IB_USER_VERBS_CMD_CREATE_QP:
    case IB_USER_VERBS_EX_CMD_CREATE_QP | kExtended:
      return CheckNewQp(command);
    case IB_USER_VERBS_CMD_QUERY_QP:
      if (const Qp* qp = qps_.Get(command.body<ib_uverbs_query_qp>().qp_handle);
          qp && qp->checked) {
        command.ChangeResponse<ib_uverbs_query_qp_resp>(
            [&](auto& response) { GrantAsAsked(*qp->checked, response); });
      }
      return;
    case IB_USER_VERBS_CMD_CREATE_SRQ:
      return CheckNewSrq(command);
    case IB_USER_VERBS_CMD_MODIFY_SRQ: {
      const auto body = command.body<ib_uverbs_modify_srq>();
      const Srq* srq = srqs_.Get(body.srq_handle);
      if (srq && srq->checked && (body.attr_mask & IBV_SRQ_MAX_WR)) {
        srq->checked->Resize(body.max_wr);
      }
      return;
    }
    case IB_USER_VERBS_CMD_QUERY_SRQ:
      if (const Srq* srq = srqs_.Get(command.body<ib_uverbs_query_srq>().srq_handle);
          srq && srq->checked) {
        command.ChangeResponse<ib_uverbs_query_srq_resp>([&](auto& response) {
          response.max_wr = srq->checked->spec().depth;
          response.max_sge = srq->checked->spec().max_sge;
        });
      }
      return;
    case IB_USER_VERBS_CMD_REG_MR:
      return command.ChangeResponse<ib_uverbs_reg_mr_resp>([&](auto& response) {
        const auto body = command.body<ib_uverbs_reg_mr>();
        const uint64_t iova = (body.access_flags & IBV_ACCESS_ZERO_BASED) ? 0 : body.hca_va;
        CheckMr(response.mr_handle, "ibv_reg_mr",
                {response.rkey, PlainPd(body.pd_handle), body.access_flags, body.start, iova,
                 body.length});
        response.lkey ^= Checker::kLkeyBit;
      });
    case IB_USER_VERBS_CMD_REREG_MR:
      return CheckChangedMr(command);
    case IB_USER_VERBS_CMD_DEREG_MR: {
      const uint32_t handle = command.body<ib_uverbs_dereg_mr>().mr_handle;
      if (const CheckedMr* mr = checked_mrs_.Get(handle)) mr->OnWithdrawn("ibv_dereg_mr");
      delete checked_mrs_.Get(handle);
      checked_mrs_.Set(handle, nullptr);
      return;
    }
    default:
      return;
  }
}

void Device::CheckNewQp(Command& command) {
  const auto body = command.extended_body<ib_uverbs_ex_create_qp>();
  command.ChangeResponse<ib_uverbs_create_qp_resp>([&](auto& response) {
    Qp& qp = *qps_.Get(response.qp_handle);
    const Srq* srq = body.is_srq ? srqs_.Get(body.srq_handle) : nullptr;
    const uint32_t pd = PlainPd(body.pd_handle);
    const auto* state = &qp.sends.header().qp_state;
    const bool receives = qp.receives.ring.attached();
    const CheckedQueue::Spec send{.kind = QueueKind::kSend,
                                  .name = qp.number,
                                  .pd = pd,
                                  .depth = body.max_send_wr,
                                  .max_sge = body.max_send_sge,
                                  .max_inline_data = body.max_inline_data,
                                  .signals_all = body.sq_sig_all != 0,
                                  .cq = qp.cqs[0]->checked.get(),
                                  .state = state};
    const CheckedQueue::Spec receive{.kind = QueueKind::kReceive,
                                     .name = qp.number,
                                     .pd = pd,
                                     .depth = receives ? body.max_recv_wr : 0,
                                     .max_sge = receives ? body.max_recv_sge : 0,
                                     .cq = qp.cqs[1]->checked.get(),
                                     .state = state};
    qp.checked.reset(
        new CheckedQp(*checker_, send, receive, srq != nullptr ? srq->checked.get() : nullptr));
    if (!qp.checked) return;
    qp.receives.checked = &qp.checked->receives;
    GrantAsAsked(*qp.checked, response);
  });
}

void Device::CheckNewSrq(Command& command) {
  const auto body = command.body<ib_uverbs_create_srq>();
  const CheckedQueue::Spec spec{.kind = QueueKind::kShared,
                                .name = body.user_handle,
                                .pd = PlainPd(body.pd_handle),
                                .depth = body.max_wr,
                                .max_sge = body.max_sge};
  command.ChangeResponse<ib_uverbs_create_srq_resp>([&](auto& response) {
    Srq& srq = *srqs_.Get(response.srq_handle);
    srq.checked.reset(new CheckedQueue(*checker_, spec));
    srq.queue.checked = srq.checked.get();
    response.max_wr = spec.depth;
    response.max_sge = spec.max_sge;
  });
}

void Device::CheckMr(uint32_t handle, const char* call, const CheckedMr::Spec& spec) {
  delete checked_mrs_.Get(handle);
  auto* mr = new CheckedMr(*checker_, spec, call);
  if (checked_mrs_.Set(handle, mr) != 0) delete mr;
}

void Device::CheckChangedMr(const Command& command) {
  const auto body = command.body<ib_uverbs_rereg_mr>();
  const CheckedMr* old = checked_mrs_.Get(body.mr_handle);
  if (old == nullptr) return;
  old->OnWithdrawn("ibv_rereg_mr");
  CheckedMr::Spec spec = old->spec;
  if (body.flags & IBV_REREG_MR_CHANGE_PD) spec.pd = PlainPd(body.pd_handle);
  if (body.flags & IBV_REREG_MR_CHANGE_ACCESS) spec.access = body.access_flags;
  if (body.flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
    spec.start = body.start;
    spec.iova = body.hca_va;
    spec.length = body.length;
  }
  if (spec.access & IBV_ACCESS_ZERO_BASED) spec.iova = 0;
  CheckMr(body.mr_handle, "ibv_rereg_mr", spec);
}

// The object has to be found before the command removes it, and awaited with no lock held.
int Device::DispatchAndCheckEvents(Command& command) {
  const uint32_t handle = command.body<ib_uverbs_destroy_cq>().cq_handle;
  const auto await = [&](const char* call, const char* kind, uint64_t name, const char* remedy,
                         const uint32_t& acknowledged, size_t word) {
    std::array<char, 32> object{};
    (void)std::snprintf(object.data(), object.size(), "%s %#lx", kind, name);
    command.ChangeResponse<std::array<uint32_t, 2>>([&](auto& reported) {
      reported[word] = AwaitAcknowledgements(connection_, call, object.data(), remedy, acknowledged,
                                             reported[word]);
    });
  };
  const auto object_in = [&](const auto& table, uint32_t code) {
    const auto* found = command.code() == code ? table.Get(handle) : nullptr;
    return found != nullptr ? found->object : nullptr;
  };
  const ibv_cq_ex* cq = object_in(cqs_, IB_USER_VERBS_CMD_DESTROY_CQ);
  const ibv_qp* qp = object_in(qps_, IB_USER_VERBS_CMD_DESTROY_QP);
  const ibv_srq* srq = object_in(srqs_, IB_USER_VERBS_CMD_DESTROY_SRQ);
  if (const int error = DispatchUnlocked(command)) return error;
  constexpr const char* kAck = "ibv_ack_async_event";
  if (cq != nullptr) {
    const auto name = reinterpret_cast<uint64_t>(cq);
    await("ibv_destroy_cq", "CQ", name, "ibv_ack_cq_events", cq->comp_events_completed, 0);
    await("ibv_destroy_cq", "CQ", name, kAck, cq->async_events_completed, 1);
  }
  if (qp != nullptr) await("ibv_destroy_qp", "QP", qp->qp_num, kAck, qp->events_completed, 0);
  if (srq != nullptr) {
    await("ibv_destroy_srq", "SRQ", reinterpret_cast<uint64_t>(srq), kAck, srq->events_completed,
          0);
  }
  return 0;
}

}  // namespace verbsd::shim
