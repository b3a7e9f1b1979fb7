#pragma once

#include <cstdint>

#include <boost/icl/interval_set.hpp>

#include "datapath/os/posix.h"
#include "protocol/verbs/address_space.h"
#include "verbs_shim/abi/messages.h"

// The memory descriptor reaches whatever is mapped at an address, and ignores its protection. These
// keep it to what a kernel device could reach.
namespace verbsd::datapath {

// The pages that a region has lost since it was registered. What is mapped there now is not its
// own.
class RevokedPages final : public verbs::PageFilter {
 public:
  size_t Permitted(uint64_t address, size_t size, bool write) const override;

  void Revoke(abi::PageRange pages);
  // Takes back the part of the last Revoke that lies in `pages`.
  void Restore(abi::PageRange pages);
  // How many separate ranges are revoked.
  size_t range_count() const { return revoked_.iterative_size(); }

 private:
  boost::icl::interval_set<uint64_t> revoked_;
  boost::icl::interval_set<uint64_t> last_revoked_;
};

// For on-demand regions, which obey the protection that each page has at the time.
class PageProtection final : public verbs::PageFilter {
 public:
  // The process's /proc/self/maps.
  explicit PageProtection(UniqueFd memory_map) : memory_map_(std::move(memory_map)) {}

  size_t Permitted(uint64_t address, size_t size, bool write) const override;

 private:
  UniqueFd memory_map_;
};

}  // namespace verbsd::datapath
