#pragma once

#include <cstdint>

#include <boost/icl/interval_set.hpp>

#include "datapath/os/posix.h"
#include "protocol/verbs/address_space.h"
#include "verbs_shim/abi/messages.h"

// /proc/PID/mem reaches whatever is mapped at an address, and ignores its protection. These filters
// limit it to what a kernel RDMA driver could reach.
namespace verbsd::datapath {

// The pages of a memory region (MR) that the application has unmapped or replaced since it was
// registered. Whatever is mapped there now does not belong to the MR.
class RevokedPages final : public verbs::PageFilter {
 public:
  size_t Permitted(uint64_t address, size_t size, bool write) const override;

  void Revoke(abi::PageRange pages);
  // Undoes the part of the last Revoke that lies in `pages`.
  void Restore(abi::PageRange pages);
  size_t range_count() const { return revoked_.iterative_size(); }

 private:
  boost::icl::interval_set<uint64_t> revoked_;
  boost::icl::interval_set<uint64_t> last_revoked_;
};

// The filter for on-demand paging (ODP) MRs, which obey each page's current protection.
class PageProtection final : public verbs::PageFilter {
 public:
  // `memory_map` is the application's /proc/self/maps.
  explicit PageProtection(UniqueFd memory_map) : memory_map_(std::move(memory_map)) {}

  size_t Permitted(uint64_t address, size_t size, bool write) const override;

 private:
  UniqueFd memory_map_;
};

}  // namespace verbsd::datapath
