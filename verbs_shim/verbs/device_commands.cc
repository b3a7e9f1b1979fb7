#include <memory>
#include <mutex>

#include "verbs_shim/abi/own_commands.h"
#include "verbs_shim/verbs/async_events.h"
#include "verbs_shim/verbs/command.h"
#include "verbs_shim/verbs/provider.h"

// The uverbs commands that need work in the shim. The rest are forwarded to the daemon unchanged.
namespace verbsd::shim {
namespace {

// libibverbs passes each object's address as its user_handle, which the kernel returns in events.
template <typename Object>
Object& ObjectAt(uint64_t user_handle) {
  return *reinterpret_cast<Object*>(user_handle);
}

constinit decltype(verbs_context::create_qp_ex) provider_create_qp_ex = nullptr;
constinit decltype(verbs_context::create_cq_ex) provider_create_cq_ex = nullptr;
constinit bool provider_is_extended = false;  // If so, each CQ has room for the extended form.

ibv_qp* CreateQpEx(ibv_context* context, ibv_qp_init_attr_ex* attributes) {
  if (attributes->qp_type == IBV_QPT_XRC_SEND || attributes->qp_type == IBV_QPT_XRC_RECV) {
    return CreateXrcQp(context, attributes, provider_create_qp_ex);
  }
  ibv_qp* qp = provider_create_qp_ex(context, attributes);
  if (qp != nullptr && (attributes->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) {
    InstallQpExOps(*reinterpret_cast<ibv_qp_ex*>(qp), attributes->send_ops_flags);
  }
  return qp;
}

// The provider refuses timestamps, so they take a second command. That can fail only if the daemon
// has gone, which the first poll reports.
ibv_cq_ex* CreateCqEx(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
  constexpr uint64_t kTimestamps =
      IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
  // An older program's structure ends before the fields that its mask leaves out.
  ibv_cq_init_attr_ex rest{};
  std::memcpy(&rest, attributes, offsetof(ibv_cq_init_attr_ex, flags));
  if (rest.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) rest.flags = attributes->flags;
  if (rest.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) rest.parent_domain = attributes->parent_domain;
  rest.wc_flags &= ~kTimestamps;
  ibv_cq_ex* cq = provider_create_cq_ex(context, &rest);
  if (cq == nullptr) return nullptr;
  InstallCqExOps(*cq);
  if (attributes->wc_flags & kTimestamps) {
    Issue(context, abi::EnableTimestamps::kCode, abi::EnableTimestamps{cq->handle});
  }
  return cq;
}

// The rxe provider lacks this verb.
int ModifyCq(ibv_cq* cq, ibv_modify_cq_attr* attributes) {
  const struct {
    ib_uverbs_cmd_hdr header;
    ib_uverbs_ex_cmd_hdr extension;
    ib_uverbs_ex_modify_cq body;
  } command{.header = {IB_USER_VERBS_EX_CMD_MODIFY_CQ | kExtended, sizeof command.body / 8},
            .body = {cq->handle,
                     attributes->attr_mask,
                     {attributes->moderate.cq_count, attributes->moderate.cq_period}}};
  return Issue(cq->context, BytesOf(command));
}

}  // namespace

int Device::Execute(std::span<const uint8_t> written) {
  if (connection_.lost()) return open_error_ != 0 ? open_error_ : EIO;
  const Uninterrupted uninterrupted;
  Command command(written);
  if (!command.is_well_formed()) return EINVAL;
  const int error = checker_ ? DispatchAndCheckEvents(command) : DispatchUnlocked(command);
  // The command may have given buffers back to the program.
  placer_.PlaceAll();
  if (error == 0) command.DeliverResponse();
  return error;
}

// These commands wait for ibv_end_poll, so they must not hold mutex_: the poller may call other
// verbs.
int Device::DispatchUnlocked(Command& command) {
  switch (command.code()) {
    case IB_USER_VERBS_CMD_RESIZE_CQ:
      return ResizeCq(command);
    case IB_USER_VERBS_CMD_MODIFY_QP: {
      const auto body = command.body<ib_uverbs_modify_qp>();
      const bool resets = (body.attr_mask & IBV_QP_STATE) && body.qp_state == IBV_QPS_RESET;
      return resets ? DispatchAndPurge(command, body.qp_handle) : Dispatch(command);
    }
    case IB_USER_VERBS_CMD_DESTROY_QP:
      return DispatchAndPurge(command, command.body<ib_uverbs_destroy_qp>().qp_handle);
    default:
      return Dispatch(command);
  }
}

int Device::Dispatch(Command& command) {
  const std::lock_guard lock(mutex_);
  const int error = DispatchLocked(command);
  if (error == 0 && checker_) Check(command);
  return error;
}

int Device::DispatchLocked(Command& command) {
  switch (command.code()) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
      return ReturnDescriptor(command);
    case abi::AllocParentDomain::kCode:
      return AllocParentDomain(command);
    case IB_USER_VERBS_CMD_DEALLOC_PD:
      return Destroy(parent_domains_, command.body<ib_uverbs_dealloc_pd>().pd_handle, command);
    case IB_USER_VERBS_CMD_REG_MR:
      return RegMr(command);
    case IB_USER_VERBS_CMD_REREG_MR:
      return ReregMr(command);
    case IB_USER_VERBS_CMD_DEREG_MR:
      return Destroy(mrs_, command.body<ib_uverbs_dereg_mr>().mr_handle, command);
    case IB_USER_VERBS_CMD_CREATE_CQ:
    case IB_USER_VERBS_EX_CMD_CREATE_CQ | kExtended:
      return CreateCq(command);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
      return DestroyCq(command);
    case IB_USER_VERBS_CMD_CREATE_SRQ:
      return CreateSrq(command);
    case IB_USER_VERBS_CMD_MODIFY_SRQ:
      return ModifySrq(command);
    case IB_USER_VERBS_CMD_DESTROY_SRQ:
      return Destroy(srqs_, command.body<ib_uverbs_destroy_srq>().srq_handle, command);
    case IB_USER_VERBS_CMD_CREATE_QP:
    case IB_USER_VERBS_EX_CMD_CREATE_QP | kExtended:
      return CreateQp(command);
    case IB_USER_VERBS_CMD_DESTROY_QP:
      return Destroy(qps_, command.body<ib_uverbs_destroy_qp>().qp_handle, command);
    case abi::OpenXrcd::kCode:
      return OpenXrcd(command);
    case IB_USER_VERBS_CMD_CLOSE_XRCD:
      return Destroy(xrcds_, command.body<ib_uverbs_close_xrcd>().xrcd_handle, command);
    case IB_USER_VERBS_CMD_CREATE_AH:
      return CreateAh(command);
    case IB_USER_VERBS_CMD_DESTROY_AH:
      return Destroy(ahs_, command.body<ib_uverbs_destroy_ah>().ah_handle, command);
    default:
      return Forward(command);
  }
}

int Device::Forward(Command& command, uint64_t argument, int fd) {
  const int error = connection_.Call({.call = abi::Call::kUverbs, .argument = argument},
                                     command.bytes, command.reply, fd);
  if (error == 0 && command.reply.header.handles > handles_)
    handles_ = command.reply.header.handles;
  return error;
}

// Returns a new Qp, Cq or Srq with the reply's part of the arena mapped, or null.
template <typename Queue>
Queue* Device::NewQueue(const Command& command) {
  const abi::Reply& header = command.reply.header;
  std::unique_ptr<Queue> queue(new Queue);
  if (queue == nullptr) return nullptr;
  queue->memory = arena_view_.Map(header.arena_offset, header.arena_size);
  return queue->memory != nullptr ? queue.release() : nullptr;
}

// The daemon cannot return to the old ring, so a failure ends the session.
int Device::MapResizedRing(void*& memory, const Command& command) {
  const abi::Reply& header = command.reply.header;
  memory = arena_view_.Map(header.arena_offset, header.arena_size);
  if (memory != nullptr) return 0;
  connection_.Close();
  return EIO;
}

template <typename T, size_t Capacity>
int Device::Destroy(Table<T, Capacity>& table, uint32_t handle, Command& command) {
  if (const int error = Forward(command)) return error;
  delete table.Get(handle);
  table.Set(handle, nullptr);
  return 0;
}

// A program that finds ibv_open_device with dlsym bypasses its wrapper. But a context needs a CQ or
// an SRQ before it can post or poll, and the first reveals its address.
void Device::InstallContextOps(ibv_context& context) {
  if (std::exchange(ops_installed_, true)) return;
  verbs_context& extended = *verbs_get_ctx(&context);
  provider_is_extended = ProviderHas(context, reinterpret_cast<void*>(extended.create_qp_ex));
  InstallWindowOps(context);
  InstallPostOps(context);
  InstallPollOps(context);
  provider_create_qp_ex = std::exchange(extended.create_qp_ex, CreateQpEx);
  provider_create_cq_ex = std::exchange(extended.create_cq_ex, CreateCqEx);
  extended.modify_cq = ModifyCq;
  InstallDomainOps(extended);
  InstallMrOps(extended);
  InstallXrcOps(extended);
}

// Both responses start with the descriptor's number.
int Device::ReturnDescriptor(Command& command) {
  if (const int error = Forward(command)) return error;
  const int pipe = command.reply.descriptors.fds[0];
  const bool is_async = command.code() == IB_USER_VERBS_CMD_GET_CONTEXT;
  const int fd = is_async ? AsyncEvents::Open(pipe) : abi::Renumber(pipe);
  if (fd < 0) return errno;
  if (const FileRef events(fd); is_async && events) {
    async_fd_ = fd;
    async_serial_ = events->serial();
  }
  std::memcpy(command.reply.body.data(), &fd, sizeof fd);
  return 0;
}

int Device::CreateCq(Command& command) {
  const auto body = command.extended_body<ib_uverbs_ex_create_cq>();
  if (const int error = Forward(command, InodeOf(body.comp_channel))) return error;
  InstallContextOps(*ObjectAt<ibv_cq>(body.user_handle).context);

  auto* cq = NewQueue<Cq>(command);
  if (cq != nullptr) {
    cq->ring = {cq->memory, command.reply.header.rings[0]};
    cq->placer = &placer_;
    cq->object = &ObjectAt<ibv_cq_ex>(body.user_handle);
  }
  return AddObject(cqs_, command.response<ib_uverbs_create_cq_resp>().cq_handle, cq,
                   IB_USER_VERBS_CMD_DESTROY_CQ);
}

int Device::ResizeCq(Command& command) {
  Cq* cq = cqs_.Get(command.body<ib_uverbs_resize_cq>().cq_handle);
  if (cq == nullptr) return Forward(command);
  const std::lock_guard lock(cq->lock);
  const std::lock_guard arm_lock(cq->arm_lock);
  placer_.PlaceAll();
  if (const int error = Forward(command)) return error;
  cq->consumer = cq->cached_producer = 0;
  if (const int error = MapResizedRing(cq->memory, command)) return error;
  cq->ring = {cq->memory, command.reply.header.rings[0]};
  if (!cq->checked) return 0;
  cq->checked->size = command.body<ib_uverbs_resize_cq>().cqe;
  command.ChangeResponse<ib_uverbs_resize_cq_resp>(
      [&](auto& response) { response.cqe = cq->checked->size; });
  return 0;
}

int Device::DestroyCq(Command& command) {
  const uint32_t handle = command.body<ib_uverbs_destroy_cq>().cq_handle;
  const Cq* cq = cqs_.Get(handle);
  return cq != nullptr && cq->pending_purges != 0 ? EBUSY : Destroy(cqs_, handle, command);
}

int Device::CreateSrq(Command& command) {
  if (const int error = Forward(command)) return error;
  auto& object = ObjectAt<ibv_srq>(command.body<ib_uverbs_create_srq>().user_handle);
  InstallContextOps(*object.context);

  const auto response = command.response<ib_uverbs_create_srq_resp>();
  auto* srq = NewQueue<Srq>(command);
  if (srq != nullptr) {
    srq->queue.ring.Attach({srq->memory, command.reply.header.rings[0]});
    srq->queue.max_sge = response.max_sge;
    srq->object = &object;
  }
  return AddObject(srqs_, response.srq_handle, srq, IB_USER_VERBS_CMD_DESTROY_SRQ);
}

int Device::ModifySrq(Command& command) {
  const auto body = command.body<ib_uverbs_modify_srq>();
  Srq* srq = srqs_.Get(body.srq_handle);
  if (srq == nullptr || !(body.attr_mask & IBV_SRQ_MAX_WR)) return Forward(command);

  const std::lock_guard lock(srq->queue.lock);
  if (const int error = Forward(command)) return error;
  if (const int error = MapResizedRing(srq->memory, command)) return error;
  srq->queue.ring.Attach({srq->memory, command.reply.header.rings[0]});
  // The provider's part of the command has the address at which it expects the new mminfo.
  ObjectAt<abi::ProviderRing>(command.body<uint64_t>(sizeof body)) = {};
  return 0;
}

int Device::CreateQp(Command& command) {
  if (const int error = Forward(command)) return error;
  const auto response = command.response<ib_uverbs_create_qp_resp>();
  auto* qp = NewQueue<Qp>(command);
  if (qp != nullptr) {
    qp->sends.Attach({qp->memory, command.reply.header.rings[0]});
    qp->receives.ring.Attach({qp->memory, command.reply.header.rings[1]});
    qp->number = response.qpn;
    qp->opcodes = static_cast<uint32_t>(command.reply.header.token);
    qp->max_send_sge = response.max_send_sge;
    qp->max_inline_data = response.max_inline_data;
    qp->receives.max_sge = response.max_recv_sge;

    // A context's first CQ may predate InstallContextOps, and then gets our polling here.
    const auto body = command.extended_body<ib_uverbs_ex_create_qp>();
    qp->object = &ObjectAt<ibv_qp>(body.user_handle);
    const bool only_sends = body.qp_type == IBV_QPT_XRC_SEND;
    qp->cqs = {cqs_.Get(body.send_cq_handle),
               cqs_.Get(only_sends ? body.send_cq_handle : body.recv_cq_handle)};
    for (const Cq* cq : qp->cqs) {
      if (provider_is_extended) InstallCqExOps(*cq->object);
    }
  }
  return AddObject(qps_, response.qp_handle, qp, IB_USER_VERBS_CMD_DESTROY_QP);
}

int Device::DispatchAndPurge(Command& command, uint32_t qp_handle) {
  const Qp* qp = qps_.Get(qp_handle);
  if (qp == nullptr) return Dispatch(command);
  const uint32_t number = qp->number;
  const std::array<Cq*, 2> cqs = qp->cqs;
  CheckedQueue* checked_srq = qp->checked ? qp->checked->srq : nullptr;
  for (Cq* cq : cqs) ++cq->pending_purges;
  const int error = Dispatch(command);
  if (error == 0) PurgeCompletions(*cqs[0], number, checked_srq);
  if (error == 0 && cqs[1] != cqs[0]) PurgeCompletions(*cqs[1], number, checked_srq);
  if (error == 0 && command.code() == IB_USER_VERBS_CMD_MODIFY_QP && qp->checked) {
    qp->checked->OnReset();
  }
  for (Cq* cq : cqs) --cq->pending_purges;
  return error;
}

int Device::CreateAh(Command& command) {
  if (const int error = Forward(command)) return error;
  auto* ah = new Ah;
  const auto body = command.body<ib_uverbs_create_ah>();
  if (ah != nullptr) ah->address = abi::AddressVector::From(body.attr.grh);
  return AddObject(ahs_, command.response<ib_uverbs_create_ah_resp>().ah_handle, ah,
                   IB_USER_VERBS_CMD_DESTROY_AH);
}

}  // namespace verbsd::shim
