#pragma once

#include <infiniband/verbs.h>

// What differs among versions of rdma-core's rxe provider. Before 34 it has no extended CQs or QPs,
// and before 36 no memory windows.
namespace verbsd::shim {

// Whether the provider has this verb of the context. If not, it is a stub in libibverbs. Call this
// before the shim has replaced any verb.
bool ProviderHas(const ibv_context& context, const void* verb);

void InstallWindowOps(ibv_context& context);

}  // namespace verbsd::shim
