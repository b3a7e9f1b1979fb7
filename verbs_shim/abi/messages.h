#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>

#include "verbs_shim/abi/rings.h"

// The control socket (SOCK_SEQPACKET). A client sends a Request and its body, and waits for a Reply
// and its body. The first request decides what kind of session the connection is. If a request is
// refused for a limit or a shortage, the reply's body is the reason, for the client to show.
namespace verbsd::abi {

// The version of everything in abi/, on which the shim and the daemon must agree exactly. It stays
// the first field of a Request and of a Reply, so that any two versions can detect a mismatch.
inline constexpr uint32_t kVersion = 7;

inline constexpr size_t kMaxBody = 2048;
inline constexpr size_t kMaxDescriptors = 3;
// The daemon turns a client away by refusing this request, even before it is sent, and hanging up.
inline constexpr uint64_t kFirstSerial = 1;

enum class Call : uint32_t {
  // `argument` is the device's number, and the request carries /proc/self/mem. A forked child's
  // body is the HandleCounts of the context that it has inherited. The reply carries
  // the arena (the memfd that holds all of the context's rings) and the doorbell eventfd.
  kOpenDevice = 1,
  // The body is VERBSD_DEVICES. The reply carries the event channel's descriptor and its `token`.
  kOpenCm,
  // Keeps a private daemon alive until the descriptor it carries becomes readable. The reply's
  // `token` repeats `run` if the daemon has that run. `argument` is zero, or the syslog priority
  // down to which a private daemon is to log meanwhile.
  kLease,
  // For verbsctl. `argument` is a Topic, and the reply carries a memfd. The daemon empties it when
  // the client closes the connection.
  kReport,

  // The body is what the library wrote to the kernel's device, and the reply's is the response.
  // For CREATE_CQ, `argument` is the inode of the completion channel. REG_MR may carry a memfd for
  // the MR's whole pages, and for an on-demand MR carries /proc/self/maps. For MIGRATE_ID,
  // `argument` is the old channel's token, and for CREATE_ID it may ask for a number. For
  // CREATE_QP, the reply's `token` is an opcode mask.
  kUverbs,
  kUcma,

  // For the next four, `argument` is an MR's handle and the body is a PageRange.
  kUnsharePages,   // The daemon unmaps the MR's memfd, and uses /proc/self/mem for all of the MR.
  kRevokePages,    // The daemon no longer accesses these addresses through the MR.
  kRestorePages,   // Undoes the last kRevokePages for these pages, which are still mapped.
  kAwaitAccesses,  // The daemon replies once the accesses that are in progress have ended.

  // The daemon sends a context's posted WRs now, before it closes or its process exits.
  kCatchUp,

  // Lets the daemon reach the process by its pid. `argument` is the address of a page that no other
  // process has. The request carries the daemon's own /proc/PID/mem, which shows that the daemon
  // can reach nothing by that means that the client could not.
  kUsePid,
  // The shim could not place a message from the PayloadRing. `argument` is the number of its QP.
  kPlacementFailed,

  // The body is VERBSD_DEVICES. The reply carries the socket from which the program reads answers.
  kOpenNetlink,
  // The body is a datagram that the program has sent to RDMA netlink.
  kNetlink,

  // The rest serve testing.h. This one makes the connection a run, whose secret number is
  // `argument`. The body is its RunOptions, and the reply carries a socket for its findings.
  kStartRun,
  kEndRun,  // The reply's body is a RunResult.
  // The body is a SPEC, and the reply's `token` is the fault's number. `argument` is added to the
  // seed, so that the hosts of a lab do not all make the same choices.
  kAddFault,
  kClearFaults,    // `argument` is a fault's number, or zero for all of the user's.
  kAskAboutCall,   // `argument` is a FastCall, which is to fail if this does.
  kReportFinding,  // `argument` is a Finding, and the body is its text.

  // For `verbsctl doctor --peer`. The body is a sockaddr_in6 that holds either family. Each later
  // request gets an empty reply until the probe is done, and then its findings as JSON.
  kProbePeer,
};

enum class Topic : uint8_t {
  kOverview,   // JSON: status and counters.
  kResources,  // JSON: the objects that the caller may see.
  // The body is a CaptureFilter, and the file has a CaptureRing for each worker. They are written
  // for as long as the connection is open.
  kCapture,
  kFaults,  // JSON: the faults that the caller may see.
};

struct Request {
  uint32_t version = kVersion;
  Call call{};
  uint64_t argument = 0;
  uint64_t serial = 0;  // The reply repeats it, so that the client can match the two.
  uint64_t run = 0;     // In a connection's first request, the run that the process is in, if any.
};

// The error of a request that has had no effect, because the client's memory is stalled. The client
// must repeat the request.
inline constexpr int32_t kAskAgain = ERESTART;

// For each kind of object, one more than the highest handle that a context has used.
using HandleCounts = std::array<uint32_t, 10>;

struct Reply {
  uint32_t version = kVersion;
  int32_t error = 0;
  uint64_t serial = 0;
  uint64_t token = 0;  // A new event channel's secret, or the opcodes that a new QP supports.
  // Where in the arena a new or resized object's rings are. A QP's send ring comes first.
  uint64_t arena_offset = 0;
  uint64_t arena_size = 0;
  std::array<RingLayout, 2> rings;
  HandleCounts handles{};   // In each reply to kUverbs.
  uint64_t is_checked = 0;  // In the reply to kOpenDevice or kOpenCm: whether to run the checker.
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

// The result excludes the last page of the address space, whose end would overflow.
inline PageRange PagesTouchedBy(uint64_t start, uint64_t length) {
  const auto offset_mask = static_cast<uint64_t>(getpagesize()) - 1;
  const uint64_t end = std::min(start + std::min(length, ~start), ~offset_mask);
  return {start & ~offset_mask, (end + offset_mask) & ~offset_mask};
}

// Returns the pages that lie wholly within an MR. Only those can be shared with the daemon.
inline PageRange WholePages(uint64_t start, uint64_t length) {
  const auto page = static_cast<uint64_t>(getpagesize());
  const uint64_t begin = (start + page - 1) / page * page;
  const uint64_t end = (start + length) / page * page;
  return start <= begin && begin < end ? PageRange{begin, end} : PageRange{};
}

// The device numbers of uverbsN, on which the sysfs tree and fstat must agree.
inline constexpr unsigned kUverbsMajor = 231;
inline constexpr unsigned kUverbsFirstMinor = 192;
// The version of the rxe provider's commands.
inline constexpr unsigned kProviderAbiVersion = 2;

// The rxe provider's struct mminfo. The shim does the posting and polling, so for every ring the
// provider is told to map the same blank page of the device.
struct ProviderRing {
  uint64_t offset = 0;
  uint32_t size = 4096;
  uint32_t pad = 0;
};

// In the sysfs tree, the target of each device's symbolic link starts with this.
inline constexpr const char* kDeviceLinkPrefix = "../../devices/virtual/";

}  // namespace verbsd::abi
