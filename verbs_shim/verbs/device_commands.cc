#include <rdma/ib_user_verbs.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>

#include "verbs_shim/memory/mappings.h"
#include "verbs_shim/memory/shared_pages.h"
#include "verbs_shim/verbs/device.h"

// The uverbs commands that need something of the shim. The rest pass straight through.
namespace verbsd::shim {
namespace {

constexpr uint32_t kExtended = IB_USER_VERBS_CMD_FLAG_EXTENDED;

// libibverbs gives the kernel each object's address, to have it back in events.
template <typename Object>
Object& ObjectAt(uint64_t user_handle) {
  return *reinterpret_cast<Object*>(user_handle);
}

constinit decltype(verbs_context::create_qp_ex) provider_create_qp_ex = nullptr;
constinit decltype(verbs_context::create_cq_ex) provider_create_cq_ex = nullptr;

ibv_qp* CreateQpEx(ibv_context* context, ibv_qp_init_attr_ex* attributes) {
  ibv_qp* qp = provider_create_qp_ex(context, attributes);
  if (qp != nullptr && (attributes->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) {
    TakeOver(*reinterpret_cast<ibv_qp_ex*>(qp), attributes->send_ops_flags);
  }
  return qp;
}

ibv_cq_ex* CreateCqEx(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
  ibv_cq_ex* cq = provider_create_cq_ex(context, attributes);
  if (cq != nullptr) TakeOver(*cq);
  return cq;
}

// The provider lacks this verb.
int ModifyCq(ibv_cq* cq, ibv_modify_cq_attr* attributes) {
  Device* device = Device::Of(cq->context);
  if (device == nullptr) return EIO;
  const struct {
    ib_uverbs_cmd_hdr header;
    ib_uverbs_ex_cmd_hdr extension;
    ib_uverbs_ex_modify_cq body;
  } command{.header = {IB_USER_VERBS_EX_CMD_MODIFY_CQ | kExtended, sizeof command.body / 8},
            .body = {cq->handle,
                     attributes->attr_mask,
                     {attributes->moderate.cq_count, attributes->moderate.cq_period}}};
  return device->Execute(BytesOf(command));
}

}  // namespace

// A command as the library wrote it, and the daemon's answer.
class Device::Command {
 public:
  explicit Command(std::span<const uint8_t> written) : bytes(written) {}

  uint32_t code() const { return Load<ib_uverbs_cmd_hdr>(bytes).command; }
  bool extended() const { return (code() & kExtended) != 0; }

  // Whether it is as long as its header says, which text that was meant for a file is not.
  bool is_well_formed() const {
    const auto header = Load<ib_uverbs_cmd_hdr>(bytes);
    const auto extension = Load<ib_uverbs_ex_cmd_hdr>(bytes, sizeof header);
    const size_t claimed = extended()
                               ? sizeof header + sizeof extension +
                                     (header.in_words + extension.provider_in_words) * size_t{8}
                               : header.in_words * size_t{4};
    return bytes.size() >= sizeof header && bytes.size() == claimed;
  }

  template <typename T>
  T body(size_t offset = 0) const {
    return Load<T>(bytes, sizeof(ib_uverbs_cmd_hdr) +
                              (extended() ? sizeof(ib_uverbs_ex_cmd_hdr) : 0) + offset);
  }

  // For a command with two forms. The older has the response's address, then the other's start.
  template <typename T>
  T extended_body() const {
    return body<T>(extended() ? 0 : sizeof(uint64_t));
  }

  template <typename T>
  T response() const {
    return Load<T>(std::span(answer.body).first(answer.size));
  }

  // In both forms of command, the response's address comes straight after the first header.
  void DeliverResponse() const {
    const auto header = Load<ib_uverbs_cmd_hdr>(bytes);
    const auto extension = Load<ib_uverbs_ex_cmd_hdr>(bytes, sizeof header);
    const size_t room = extended() ? (header.out_words + extension.provider_out_words) * size_t{8}
                                   : header.out_words * size_t{4};
    if (room == 0) return;
    auto* out = reinterpret_cast<uint8_t*>(extension.response);
    std::memset(out, 0, room);
    std::memcpy(out, answer.body.data(), std::min(room, answer.size));
  }

  std::span<const uint8_t> bytes;
  Answer answer;
};

int Device::Execute(std::span<const uint8_t> written) {
  if (connection_.lost()) return EIO;
  const Uninterrupted uninterrupted;
  Command command(written);
  if (!command.is_well_formed()) return EINVAL;
  // These two wait for a batch of polling to end, and that batch may call other verbs.
  const int error = command.code() == IB_USER_VERBS_CMD_RESIZE_CQ    ? ResizeCq(command)
                    : command.code() == IB_USER_VERBS_CMD_DESTROY_QP ? DestroyQp(command)
                                                                     : Dispatch(command);
  if (error == 0) command.DeliverResponse();
  return error;
}

int Device::Dispatch(Command& command) {
  const std::lock_guard lock(mutex_);
  switch (command.code()) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
      return ReturnDescriptor(command);
    case IB_USER_VERBS_CMD_REG_MR:
      return RegMr(command);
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
    case IB_USER_VERBS_CMD_CREATE_AH:
      return CreateAh(command);
    case IB_USER_VERBS_CMD_DESTROY_AH:
      return Destroy(ahs_, command.body<ib_uverbs_destroy_ah>().ah_handle, command);
    default:
      return Forward(command);
  }
}

int Device::Forward(Command& command, uint64_t argument, int fd) {
  return connection_.Call({.call = abi::Call::kUverbs, .argument = argument}, command.bytes,
                          command.answer, fd);
}

bool Device::Map(SharedMemory& memory, const Command& command) {
  return memory.Map(arena_.checked(), command.answer.reply.arena_offset,
                    command.answer.reply.arena_size);
}

// The daemon has moved to a ring that we could not map, and there is no way back.
int Device::Abandon() {
  connection_.Close();
  return EIO;
}

// Records a new object, or with null has the daemon destroy its half.
template <typename T, size_t Capacity>
int Device::Keep(Table<T, Capacity>& table, uint32_t handle, T* object, uint32_t destroy_code) {
  if (object != nullptr && table.Set(handle, object)) return 0;
  // An AH's or a region's handle comes first in its command, and the others' after the response's
  // address.
  const struct {
    ib_uverbs_cmd_hdr header;
    std::array<uint32_t, 4> body;
  } bytes{{destroy_code, sizeof bytes / 4}, {handle, 0, handle, 0}};
  Command destroy(BytesOf(bytes));
  Forward(destroy);
  delete object;
  return ENOMEM;
}

template <typename T, size_t Capacity>
int Device::Destroy(Table<T, Capacity>& table, uint32_t handle, Command& command) {
  if (const int error = Forward(command)) return error;
  delete table.Get(handle);
  table.Set(handle, nullptr);
  return 0;
}

// A context needs a CQ or an SRQ before it can post or poll, and the first shows us where it is.
void Device::TakeOver(ibv_context& context) {
  if (std::exchange(taken_over_, true)) return;
  TakeOverPosting(context);
  TakeOverPolling(context);
  verbs_context& extended = *verbs_get_ctx(&context);
  provider_create_qp_ex = std::exchange(extended.create_qp_ex, CreateQpEx);
  provider_create_cq_ex = std::exchange(extended.create_cq_ex, CreateCqEx);
  extended.modify_cq = ModifyCq;
}

// Both responses start with the descriptor's number.
int Device::ReturnDescriptor(Command& command) {
  if (const int error = Forward(command)) return error;
  const int fd = abi::Renumber(command.answer.received.fds[0]);
  std::memcpy(command.answer.body.data(), &fd, sizeof fd);
  if (command.code() == IB_USER_VERBS_CMD_GET_CONTEXT) async_events_inode_ = InodeOf(fd);
  return 0;
}

int Device::RegMr(Command& command) {
  const auto body = command.body<ib_uverbs_reg_mr>();
  const bool on_demand = (body.access_flags & IBV_ACCESS_ON_DEMAND) != 0;
  std::unique_ptr<Region> region(new Region(connection_, body.start, body.length, on_demand));
  if (region == nullptr) return ENOMEM;
  // As with pinning, the protection that counts for an ordinary region is that of this moment.
  if (!on_demand && body.start + body.length > body.start &&
      !IsAccessible(region->pages, (body.access_flags & IBV_ACCESS_LOCAL_WRITE) != 0)) {
    return EFAULT;
  }
  std::optional<MemoryMap> map;
  if (on_demand && map.emplace().fd() < 0) return errno;
  SharePages(*region);
  if (const int error = Forward(command, 0, map ? map->fd() : region->file.get())) return error;
  const uint32_t handle = command.response<ib_uverbs_reg_mr_resp>().mr_handle;
  region->Confirm(handle);
  return Keep(mrs_, handle, region.release(), IB_USER_VERBS_CMD_DEREG_MR);
}

int Device::CreateCq(Command& command) {
  const auto body = command.extended_body<ib_uverbs_ex_create_cq>();
  if (const int error = Forward(command, InodeOf(body.comp_channel))) return error;
  TakeOver(*ObjectAt<ibv_cq>(body.user_handle).context);

  auto* cq = new Cq;
  if (cq != nullptr && !Map(cq->memory, command)) delete std::exchange(cq, nullptr);
  if (cq != nullptr) {
    cq->ring = {cq->memory.data(), command.answer.reply.rings[0]};
    cq->object = &ObjectAt<ibv_cq_ex>(body.user_handle);
  }
  return Keep(cqs_, command.response<ib_uverbs_create_cq_resp>().cq_handle, cq,
              IB_USER_VERBS_CMD_DESTROY_CQ);
}

int Device::ResizeCq(Command& command) {
  Cq* cq = cqs_.Get(command.body<ib_uverbs_resize_cq>().cq_handle);
  if (cq == nullptr) return EINVAL;
  const std::lock_guard lock(cq->lock);
  const std::lock_guard arm_lock(cq->arm_lock);
  if (const int error = Forward(command)) return error;
  cq->polled = cq->produced = 0;
  if (!Map(cq->memory, command)) return Abandon();
  cq->ring = {cq->memory.data(), command.answer.reply.rings[0]};
  return 0;
}

int Device::DestroyCq(Command& command) {
  const uint32_t handle = command.body<ib_uverbs_destroy_cq>().cq_handle;
  const Cq* cq = cqs_.Get(handle);
  return cq != nullptr && cq->purges_due != 0 ? EBUSY : Destroy(cqs_, handle, command);
}

int Device::CreateSrq(Command& command) {
  if (const int error = Forward(command)) return error;
  TakeOver(*ObjectAt<ibv_srq>(command.body<ib_uverbs_create_srq>().user_handle).context);

  const auto response = command.response<ib_uverbs_create_srq_resp>();
  auto* srq = new Srq;
  if (srq != nullptr && !Map(srq->memory, command)) delete std::exchange(srq, nullptr);
  if (srq != nullptr) {
    srq->queue.ring.Attach({srq->memory.data(), command.answer.reply.rings[0]});
    srq->queue.max_sge = response.max_sge;
  }
  return Keep(srqs_, response.srq_handle, srq, IB_USER_VERBS_CMD_DESTROY_SRQ);
}

int Device::ModifySrq(Command& command) {
  const auto body = command.body<ib_uverbs_modify_srq>();
  Srq* srq = srqs_.Get(body.srq_handle);
  if (srq == nullptr || !(body.attr_mask & IBV_SRQ_MAX_WR)) return Forward(command);

  const std::lock_guard lock(srq->queue.lock);
  if (const int error = Forward(command)) return error;
  if (!Map(srq->memory, command)) return Abandon();
  srq->queue.ring.Attach({srq->memory.data(), command.answer.reply.rings[0]});
  // The provider's part of the command says where it wants to hear of its new ring.
  ObjectAt<abi::ProviderRing>(command.body<uint64_t>(sizeof body)) = {};
  return 0;
}

int Device::CreateQp(Command& command) {
  if (const int error = Forward(command)) return error;
  const auto response = command.response<ib_uverbs_create_qp_resp>();
  auto* qp = new Qp;
  if (qp != nullptr && !Map(qp->memory, command)) delete std::exchange(qp, nullptr);
  if (qp != nullptr) {
    qp->sends.Attach({qp->memory.data(), command.answer.reply.rings[0]});
    qp->receives.ring.Attach({qp->memory.data(), command.answer.reply.rings[1]});
    qp->number = response.qpn;
    qp->opcodes = static_cast<uint32_t>(command.answer.reply.token);
    qp->max_send_sge = response.max_send_sge;
    qp->max_inline_data = response.max_inline_data;
    qp->receives.max_sge = response.max_recv_sge;

    // A context's first CQ was made before we could wrap its creation. It has been empty until now.
    const auto body = command.extended_body<ib_uverbs_ex_create_qp>();
    qp->cqs = {cqs_.Get(body.send_cq_handle), cqs_.Get(body.recv_cq_handle)};
    for (const Cq* cq : qp->cqs) shim::TakeOver(*cq->object);
  }
  return Keep(qps_, response.qp_handle, qp, IB_USER_VERBS_CMD_DESTROY_QP);
}

int Device::DestroyQp(Command& command) {
  const Qp* qp = qps_.Get(command.body<ib_uverbs_destroy_qp>().qp_handle);
  if (qp == nullptr) return Dispatch(command);
  const uint32_t number = qp->number;
  const std::array<Cq*, 2> cqs = qp->cqs;
  for (Cq* cq : cqs) ++cq->purges_due;
  const int error = Dispatch(command);
  if (error == 0) Purge(*cqs[0], number);
  if (error == 0 && cqs[1] != cqs[0]) Purge(*cqs[1], number);
  for (Cq* cq : cqs) --cq->purges_due;
  return error;
}

int Device::CreateAh(Command& command) {
  if (const int error = Forward(command)) return error;
  auto* ah = new Ah;
  if (ah != nullptr)
    ah->address = abi::AddressVector::From(command.body<ib_uverbs_create_ah>().attr.grh);
  return Keep(ahs_, command.response<ib_uverbs_create_ah_resp>().ah_handle, ah,
              IB_USER_VERBS_CMD_DESTROY_AH);
}

}  // namespace verbsd::shim
