#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "verbs_shim/abi/rings.h"

// The control socket (SOCK_SEQPACKET). A client sends a Request and its body, and waits for a Reply
// and its body. The first request opens the connection as one kind of session.
namespace verbsd::abi {

// Covers everything in abi/. Shim and daemon must agree exactly. The first field of a Request and
// of a Reply never moves, so that they can tell when they do not.
inline constexpr uint32_t kVersion = 2;

inline constexpr size_t kMaxBody = 2048;
inline constexpr size_t kMaxDescriptors = 3;

enum class Call : uint32_t {
  // `argument` is the device's number; carries the memory descriptor. The reply carries the arena
  // and the doorbell eventfd.
  kOpenDevice = 1,
  // The body is VERBSD_DEVICES. The reply carries the channel's descriptor, and names it in
  // `token`.
  kOpenCm,
  // Keeps a private daemon alive until the descriptor it carries becomes readable.
  kLease,
  // For verbsctl. `argument` is one of the topics in daemon/control/topics.h.
  kReport,

  // The body is what the library wrote to the kernel's device, and the reply's is the response.
  // For CREATE_CQ, `argument` is the inode of the completion channel. REG_MR may carry a memfd for
  // the region's whole pages, and for an on-demand region carries /proc/self/maps. For MIGRATE_ID,
  // `argument` is the old channel's token. For CREATE_QP, the reply's `token` has a bit for each
  // opcode that the QP takes.
  kUverbs,
  kUcma,

  // For these four, `argument` is a region's handle and the body a PageRange.
  kUnsharePages,   // Goes back to the memory descriptor for all of the region.
  kRevokePages,    // No access may reach these addresses through the region any more.
  kRestorePages,   // Of the pages that the last kRevokePages took, these are still mapped.
  kAwaitAccesses,  // Is answered once the accesses that are under way have ended.

  // Sends what a context has posted, since it is about to close or its process to exit.
  kCatchUp,
};

struct Request {
  uint32_t version = kVersion;
  Call call{};
  uint64_t argument = 0;
  uint64_t serial = 0;  // Comes back in the reply, so that none is taken for another's.
};

struct Reply {
  uint32_t version = kVersion;
  int32_t error = 0;
  uint64_t serial = 0;
  uint64_t token = 0;  // A new event channel's secret, or the opcodes that a new QP takes.
  // The part of the arena that a new or resized object has. A QP's send ring comes first.
  uint64_t arena_offset = 0;
  uint64_t arena_size = 0;
  std::array<RingLayout, 2> rings;
};

struct PageRange {
  uint64_t begin = 0;
  uint64_t end = 0;

  bool empty() const { return begin >= end; }
  size_t size() const { return empty() ? 0 : end - begin; }
  PageRange Intersection(PageRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// It stops short of the last page of the address space, whose end has no number.
inline PageRange PagesTouchedBy(uint64_t start, uint64_t length) {
  const auto offset_mask = static_cast<uint64_t>(getpagesize()) - 1;
  const uint64_t end = std::min(start + std::min(length, ~start), ~offset_mask);
  return {start & ~offset_mask, (end + offset_mask) & ~offset_mask};
}

// The pages that lie wholly within a region: those that can be shared.
inline PageRange WholePages(uint64_t start, uint64_t length) {
  const auto page = static_cast<uint64_t>(getpagesize());
  const uint64_t begin = (start + page - 1) / page * page;
  const uint64_t end = (start + length) / page * page;
  return start <= begin && begin < end ? PageRange{begin, end} : PageRange{};
}

// What the sysfs tree says and fstat must agree with.
inline constexpr unsigned kUverbsMajor = 231;
inline constexpr unsigned kUverbsFirstMinor = 192;

// The rxe provider's struct mminfo. The shim does the posting and polling, so for every ring the
// provider is told to map the same blank page of the device.
struct ProviderRing {
  uint64_t offset = 0;
  uint32_t size = 4096;
  uint32_t pad = 0;
};

// In the sysfs tree, the link to each of our devices starts like this.
inline constexpr const char* kDeviceLinkPrefix = "../../devices/verbsd/";

}  // namespace verbsd::abi
