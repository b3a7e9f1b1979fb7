#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>

#include "verbs_shim/core/support.h"

// Thread domains and parent domains. A thread domain permits a provider to omit its locks, and a
// parent domain offers it allocators. The shim needs neither, since an uncontended lock is cheap
// and the rings must be in the arena. What remains is a PD that is interchangeable with another.
namespace verbsd::shim {

struct ThreadDomain : ibv_td, NoThrowNew {
  std::atomic<uint32_t> users = 0;
};

struct ParentDomain : NoThrowNew {
  ParentDomain(uint32_t its_pd, ThreadDomain* its_thread_domain)
      : pd(its_pd), thread_domain(its_thread_domain) {
    if (thread_domain != nullptr) ++thread_domain->users;
  }
  ParentDomain(ParentDomain&&) = delete;
  ~ParentDomain() {
    if (thread_domain != nullptr) --thread_domain->users;
  }

  const uint32_t pd;  // The handle of the plain PD that it stands for.
  ThreadDomain* const thread_domain;
};

void InstallDomainOps(verbs_context& context);

}  // namespace verbsd::shim
