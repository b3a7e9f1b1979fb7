#include "verbs_shim/verbs/xrc.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>

#include "verbs_shim/abi/own_commands.h"
#include "verbs_shim/verbs/command.h"

namespace verbsd::shim {
namespace {

uint32_t HandleOf(const ibv_xrcd* xrcd) { return static_cast<const Xrcd*>(xrcd)->handle; }

bool HasAll(uint32_t mask, uint32_t needed) { return (mask & needed) == needed; }

ibv_xrcd* OpenDomain(ibv_context* context, ibv_xrcd_init_attr* attributes) {
  if (attributes->comp_mask >= IBV_XRCD_INIT_ATTR_RESERVED) return NullWith(EOPNOTSUPP);
  if (!HasAll(attributes->comp_mask, IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS)) {
    return NullWith(EINVAL);
  }
  struct stat file {};
  if (attributes->fd != -1 && fstat(attributes->fd, &file) != 0) return nullptr;
  const abi::OpenXrcd body{0, file.st_dev, file.st_ino, attributes->fd, attributes->oflags};
  uint32_t handle = 0;
  if (const int error = IssueFor(context, abi::OpenXrcd::kCode, body, handle)) {
    return NullWith(error);
  }
  Xrcd* xrcd = Device::Of(context)->FindXrcd(handle);
  xrcd->context = context;
  return xrcd;
}

int CloseDomain(ibv_xrcd* xrcd) {
  return Issue(xrcd->context, IB_USER_VERBS_CMD_CLOSE_XRCD, ib_uverbs_close_xrcd{HandleOf(xrcd)});
}

// libibverbs keeps these two in the context, without their types, for its oldest programs.
template <typename Function>
Function* CompatOp(void* (*op)()) {
  return reinterpret_cast<Function*>(reinterpret_cast<void*>(op));
}

// The provider makes a plain SRQ, so that its other verbs work on it.
ibv_srq* CreateSrqEx(ibv_context* context, ibv_srq_init_attr_ex* attributes) {
  constexpr uint32_t kForXrc = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
  const uint32_t mask = attributes->comp_mask;
  const ibv_srq_type type = (mask & IBV_SRQ_INIT_ATTR_TYPE) ? attributes->srq_type : IBV_SRQT_BASIC;
  if (type > IBV_SRQT_XRC || mask >= IBV_SRQ_INIT_ATTR_RESERVED) return NullWith(EOPNOTSUPP);
  if (!HasAll(mask, IBV_SRQ_INIT_ATTR_PD | (type == IBV_SRQT_XRC ? kForXrc : 0))) {
    return NullWith(EINVAL);
  }
  ibv_srq_init_attr plain{attributes->srq_context, attributes->attr};
  ibv_srq* srq =
      CompatOp<decltype(ibv_create_srq)>(context->ops._compat_create_srq)(attributes->pd, &plain);
  if (srq == nullptr) return nullptr;
  *srq = {context,     attributes->srq_context,   attributes->pd,
          srq->handle, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
  attributes->attr = plain.attr;
  if (type == IBV_SRQT_BASIC) return srq;

  const abi::MakeXrcSrq body{.srq_handle = srq->handle,
                             .xrcd_handle = HandleOf(attributes->xrcd),
                             .cq_handle = attributes->cq->handle};
  Srq& own = *Device::Of(context)->Find(*srq);
  if (own.checked) own.checked->StopTracking();
  const int error = IssueFor(context, abi::MakeXrcSrq::kCode, body, own.number);
  if (error == 0) return srq;
  CompatOp<decltype(ibv_destroy_srq)>(context->ops._compat_destroy_srq)(srq);
  return NullWith(error);
}

int GetSrqNumber(ibv_srq* object, uint32_t* number) {
  const Device* device = Device::Of(object->context);
  const Srq* srq = device != nullptr ? device->Find(*object) : nullptr;
  if (srq == nullptr) return EIO;
  if (srq->number == 0) return EOPNOTSUPP;
  *number = srq->number;
  return 0;
}

// The provider modifies, queries and frees a target QP as it does its own, which extend ibv_qp.
// Zeros there tell it that the QP has no rings to unmap.
ibv_qp* NewTarget(ibv_xrcd* xrcd, uint32_t code, ib_uverbs_open_qp body, void* user_context,
                  ibv_qp_state state) {
  constexpr size_t kAboveAnyProvidersSize = 2048;
  auto* qp = static_cast<ibv_qp*>(std::calloc(1, kAboveAnyProvidersSize));
  if (qp == nullptr) return nullptr;
  // Another thread may read an event about the QP as soon as the daemon has it.
  *qp = {.context = xrcd->context,
         .qp_context = user_context,
         .state = state,
         .qp_type = IBV_QPT_XRC_RECV,
         .mutex = PTHREAD_MUTEX_INITIALIZER,
         .cond = PTHREAD_COND_INITIALIZER};
  body.user_handle = reinterpret_cast<uint64_t>(qp);
  body.pd_handle = HandleOf(xrcd);
  ib_uverbs_create_qp_resp response{};
  if (const int error = IssueFor(xrcd->context, code, body, response)) {
    std::free(qp);
    return NullWith(error);
  }
  qp->handle = response.qp_handle;
  qp->qp_num = response.qpn;
  return qp;
}

ibv_qp* OpenTarget(ibv_context* /*context*/, ibv_qp_open_attr* attributes) {
  const uint32_t mask = attributes->comp_mask;
  if (mask >= IBV_QP_OPEN_ATTR_RESERVED) return NullWith(EOPNOTSUPP);
  if (!HasAll(mask, IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE)) {
    return NullWith(EINVAL);
  }
  return NewTarget(
      attributes->xrcd, IB_USER_VERBS_CMD_OPEN_QP,
      {.qpn = attributes->qp_num, .qp_type = static_cast<uint8_t>(attributes->qp_type)},
      attributes->qp_context, IBV_QPS_UNKNOWN);
}

}  // namespace

// To close any descriptor of the file but an O_PATH one would release the program's locks on it.
int Device::OpenXrcd(Command& command) {
  if (const int error = Forward(command)) return error;
  const auto handle = command.response<uint32_t>();
  auto* xrcd = new Xrcd;
  if (xrcd != nullptr) xrcd->handle = handle;
  if (const int fd = command.body<abi::OpenXrcd>().fd; xrcd != nullptr && fd != -1) {
    std::array<char, 40> path{};
    (void)std::snprintf(path.data(), path.size(), "/proc/thread-self/fd/%d", fd);
    xrcd->file.Adopt(open(path.data(), O_PATH | O_CLOEXEC));
  }
  return AddObject(xrcds_, handle, xrcd, IB_USER_VERBS_CMD_CLOSE_XRCD);
}

ibv_qp* CreateXrcQp(ibv_context* context, ibv_qp_init_attr_ex* attributes,
                    decltype(verbs_context::create_qp_ex) provider_create) {
  constexpr uint32_t kKnown = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD |
                              IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  const uint32_t mask = attributes->comp_mask;
  if ((mask & ~kKnown) || ((mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) && attributes->create_flags)) {
    return NullWith(EOPNOTSUPP);
  }
  if (attributes->qp_type == IBV_QPT_XRC_RECV) {
    if (!(mask & IBV_QP_INIT_ATTR_XRCD)) return NullWith(EINVAL);
    attributes->cap = {};
    return NewTarget(attributes->xrcd, abi::kCreateXrcTarget, {}, attributes->qp_context,
                     IBV_QPS_RESET);
  }

  // The provider passes an initiator's type on, unless it is asked for the ibv_wr_* builders.
  const bool has_builders = (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0;
  if (has_builders && attributes->send_ops_flags >= IBV_QP_EX_WITH_TSO) return NullWith(EOPNOTSUPP);
  attributes->comp_mask &= IBV_QP_INIT_ATTR_PD;
  ibv_qp* qp = provider_create(context, attributes);
  attributes->comp_mask = mask;
  if (qp != nullptr) InstallQpExOps(*reinterpret_cast<ibv_qp_ex*>(qp), 0);
  return qp;
}

void InstallXrcOps(verbs_context& context) {
  context.open_xrcd = OpenDomain;
  context.close_xrcd = CloseDomain;
  context.create_srq_ex = CreateSrqEx;
  context.get_srq_num = GetSrqNumber;
  context.open_qp = OpenTarget;
}

}  // namespace verbsd::shim
