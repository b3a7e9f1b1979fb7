#include "verbs_shim/verbs/domains.h"

#include "verbs_shim/abi/own_commands.h"
#include "verbs_shim/verbs/command.h"

namespace verbsd::shim {
namespace {

ibv_td* AllocTd(ibv_context* context, ibv_td_init_attr* attributes) {
  if (attributes->comp_mask != 0) return NullWith(EINVAL);
  auto* domain = new ThreadDomain;
  if (domain != nullptr) domain->context = context;
  return domain;
}

int DeallocTd(ibv_td* object) {
  auto* domain = static_cast<ThreadDomain*>(object);
  if (domain->users != 0) return EBUSY;
  delete domain;
  return 0;
}

// The result has a handle of its own, so the provider's ibv_dealloc_pd serves it too, and frees it.
ibv_pd* AllocParent(ibv_context* context, ibv_parent_domain_init_attr* attributes) {
  constexpr uint32_t kAllowUnprotectedMemory = 1 << 2;  // For confidential guests.
  constexpr uint32_t kKnown = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
                              IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT | kAllowUnprotectedMemory;
  if ((attributes->comp_mask & ~kKnown) || attributes->pd == nullptr ||
      attributes->pd->context != context ||
      (attributes->td != nullptr && attributes->td->context != context)) {
    return NullWith(EINVAL);
  }
  auto* pd = static_cast<ibv_pd*>(std::calloc(1, sizeof(ibv_pd)));
  if (pd == nullptr) return nullptr;
  pd->context = context;
  const abi::AllocParentDomain body{.thread_domain = reinterpret_cast<uint64_t>(attributes->td),
                                    .pd_handle = attributes->pd->handle};
  const int error = IssueFor(context, abi::AllocParentDomain::kCode, body, pd->handle);
  if (error == 0) return pd;
  std::free(pd);
  return NullWith(error);
}

}  // namespace

int Device::AllocParentDomain(Command& command) {
  if (const int error = Forward(command)) return error;
  const auto body = command.body<abi::AllocParentDomain>();
  auto* thread_domain = static_cast<ThreadDomain*>(reinterpret_cast<ibv_td*>(body.thread_domain));
  return AddObject(parent_domains_, command.response<ib_uverbs_alloc_pd_resp>().pd_handle,
                   new ParentDomain(PlainPd(body.pd_handle), thread_domain),
                   IB_USER_VERBS_CMD_DEALLOC_PD);
}

uint32_t Device::PlainPd(uint32_t handle) const {
  const ParentDomain* parent = parent_domains_.Get(handle);
  return parent != nullptr ? parent->pd : handle;
}

void InstallDomainOps(verbs_context& context) {
  context.alloc_td = AllocTd;
  context.dealloc_td = DeallocTd;
  context.alloc_parent_domain = AllocParent;
}

}  // namespace verbsd::shim
