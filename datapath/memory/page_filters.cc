#include "datapath/memory/page_filters.h"

#include <sys/ioctl.h>

#include "verbs_shim/abi/memory_map.h"

namespace verbsd::datapath {
namespace {

auto IntervalOf(abi::PageRange range) {
  return boost::icl::interval<uint64_t>::right_open(range.begin, range.end);
}

// Linux's struct procmap_query, which came with 6.11.
struct VmaQuery {
  static constexpr uint64_t kReadable = 1, kWritable = 2;

  uint64_t size = sizeof(VmaQuery);
  uint64_t required_flags = 0;
  uint64_t address = 0;
  uint64_t vma_start = 0;
  uint64_t vma_end = 0;
  std::array<uint64_t, 8> unused{};
};
constexpr unsigned long kProcmapQuery = _IOWR('f', 17, VmaQuery);

}  // namespace

size_t RevokedPages::Permitted(uint64_t address, size_t size, bool /*write*/) const {
  const auto first = revoked_.lower_bound(IntervalOf({address, address + size}));
  if (first == revoked_.end()) return size;
  return std::min<uint64_t>(size, std::max(first->lower(), address) - address);
}

void RevokedPages::Revoke(abi::PageRange pages) {
  last_revoked_ = boost::icl::interval_set<uint64_t>(IntervalOf(pages)) - revoked_;
  revoked_ += IntervalOf(pages);
}

void RevokedPages::Restore(abi::PageRange pages) {
  for (const auto& interval : last_revoked_) revoked_ -= interval & IntervalOf(pages);
}

size_t PageProtection::Permitted(uint64_t address, size_t size, bool write) const {
  const uint64_t end = address + size;
  for (uint64_t next = address; next < end;) {
    VmaQuery query{.required_flags = write ? VmaQuery::kWritable : VmaQuery::kReadable,
                   .address = next};
    if (ioctl(memory_map_.get(), kProcmapQuery, &query) != 0) {
      if (errno == ENOENT) return next - address;
      // An older kernel has only the text of /proc/PID/maps, which is much slower to read.
      return abi::VmaReader(memory_map_.get(), {address, end})
          .SizeAllowing(write ? PROT_WRITE : PROT_READ);
    }
    next = query.vma_end;
  }
  return size;
}

}  // namespace verbsd::datapath
