#include "verbs_shim/verbs/provider.h"

#include <rdma/ib_user_verbs.h>

#include "verbs_shim/verbs/command.h"

namespace verbsd::shim {
namespace {

const void* LibraryOf(const void* function) {
  Dl_info found{};
  dladdr(function, &found);
  return found.dli_fbase;
}

ibv_mw* AllocWindow(ibv_pd* pd, ibv_mw_type type) {
  auto* window = static_cast<ibv_mw*>(std::malloc(sizeof(ibv_mw)));
  if (window == nullptr) return nullptr;
  const ib_uverbs_alloc_mw body{.pd_handle = pd->handle, .mw_type = static_cast<uint8_t>(type)};
  ib_uverbs_alloc_mw_resp response{};
  if (const int error = IssueFor(pd->context, IB_USER_VERBS_CMD_ALLOC_MW, body, response)) {
    std::free(window);
    return NullWith(error);
  }
  *window = {pd->context, pd, response.rkey, response.mw_handle, type};
  return window;
}

int DeallocWindow(ibv_mw* window) {
  const int error = Issue(window->context, IB_USER_VERBS_CMD_DEALLOC_MW,
                          ib_uverbs_dealloc_mw{.mw_handle = window->handle});
  if (error == 0) std::free(window);
  return error;
}

}  // namespace

bool ProviderHas(const ibv_context& context, const void* verb) {
  return LibraryOf(verb) == LibraryOf(reinterpret_cast<void*>(context.ops.post_send));
}

void InstallWindowOps(ibv_context& context) {
  if (ProviderHas(context, reinterpret_cast<void*>(context.ops.alloc_mw))) return;
  context.ops.alloc_mw = AllocWindow;
  context.ops.dealloc_mw = DeallocWindow;
}

}  // namespace verbsd::shim
