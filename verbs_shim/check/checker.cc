#include "verbs_shim/check/checker.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <new>

#include "verbs_shim/check/queues.h"

namespace verbsd::shim {
namespace {

using Checkers = boost::intrusive::list<Checker>;

// The list is never destroyed, since memory is freed until the process's last moment.
constinit Checkers* checkers = nullptr;
// A child may free memory before it has run the shim's fork handler, or without it.
constinit std::atomic<pid_t> process_of_checkers = 0;
constinit uint64_t pinned_bytes = 0;
constinit bool has_reported_memlock = false;

uint64_t PinnedBy(const CheckedMr::Spec& mr) {
  return (mr.access & IBV_ACCESS_ON_DEMAND) ? 0 : abi::PagesTouchedBy(mr.start, mr.length).size();
}

// Linux exempts a process that has CAP_IPC_LOCK. One whose limit is below Linux's default is held
// to it all the same, so that root can ask for the check.
uint64_t MostThatMayBePinned() {
  constexpr uint64_t kLinuxDefault = 8 << 20;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> capabilities{};
  RawSyscall(SYS_capget, reinterpret_cast<long>(&header),
             reinterpret_cast<long>(capabilities.data()));
  const bool is_exempt = (capabilities[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
  return is_exempt && limit.rlim_cur >= kLinuxDefault ? RLIM_INFINITY : limit.rlim_cur;
}

}  // namespace

CheckedMr::CheckedMr(Checker& of, const Spec& registered, const char* call)
    : checker(of), spec(registered) {
  const CheckLock lock;
  checker.mrs_.insert(*this);
  pinned_bytes += PinnedBy(spec);
  const uint64_t most = MostThatMayBePinned();
  if (pinned_bytes <= most || std::exchange(has_reported_memlock, true)) return;
  Report(checker.connection_, abi::Finding::kMemlock,
         "%s: with the MR of %lu bytes at %#lx, a kernel device would pin %lu KiB, and `ulimit -l` "
         "allows %lu: register less, use IBV_ACCESS_ON_DEMAND, or raise the limit wherever the "
         "program runs",
         call, spec.length, spec.start, pinned_bytes >> 10, most >> 10);
}

CheckedMr::~CheckedMr() {
  if (checker.connection_.inherited()) return;
  const CheckLock lock;
  checker.mrs_.erase(checker.mrs_.iterator_to(*this));
  checker.stale_keys_[checker.deregistered_++ % checker.stale_keys_.size()] = spec.rkey;
  pinned_bytes -= PinnedBy(spec);
}

void CheckedMr::OnWithdrawn(const char* call) const {
  const CheckLock lock;
  checker.buffers_.ForEach({spec.start, spec.start + spec.length}, [&](Use& use) {
    if (use.key == spec.rkey) use.queue->OnBufferGone(use, call, "deregistered");
  });
}

Checker::Checker(Connection& connection) : connection_(connection) {
  alignas(Checkers) static constinit std::array<std::byte, sizeof(Checkers)> storage{};
  const CheckLock lock;
  if (checkers == nullptr) checkers = new (storage.data()) Checkers;
  checkers->push_back(*this);
  process_of_checkers = getpid();
}

Checker::~Checker() {
  if (connection_.inherited()) return;
  const CheckLock lock;
  checkers->erase(checkers->iterator_to(*this));
}

void Checker::ResetInChild() {
  CheckLock::ResetInChild();
  checkers = nullptr;
  pinned_bytes = 0;
  has_reported_memlock = false;
  Buffers::watched_in_process = 0;
}

void Checker::OnRelease(const char* call, abi::PageRange bytes) {
  if (CheckLock::is_held_by_this_thread() || process_of_checkers != getpid()) return;
  const CheckLock lock;
  for (Checker& checker : *checkers) {
    checker.buffers_.ForEach(bytes, [&](Use& use) { use.queue->OnBufferGone(use, call, "freed"); });
  }
}

void Checker::OnCompletion(const ibv_wc& completion) {
  const CheckLock lock;
  const auto found = qps_.find(completion.qp_num);
  if (found != qps_.end()) found->qp->OnCompletion(completion);
}

const char* Checker::Translate(ibv_sge& sge, uint32_t pd, bool is_written,
                               abi::PageRange& bytes) const {
  const uint32_t rkey = sge.lkey ^ kLkeyBit;
  const auto found = mrs_.find(rkey);
  if (found == mrs_.end()) {
    if (mrs_.count(sge.lkey) != 0) {
      return "is an MR's rkey: use its lkey, which is another number on some NICs";
    }
    const bool is_stale = std::ranges::count(stale_keys_, rkey) != 0;
    return is_stale ? "is stale: keep the MR registered for as long as its key is used"
                    : "names no MR of this device context: use the lkey that ibv_reg_mr returned";
  }
  sge.lkey = rkey;
  const CheckedMr::Spec& mr = found->spec;
  if (mr.pd != pd) return "is of an MR in another PD: register the memory in the queue's own PD";
  if (sge.addr < mr.iova || sge.length > mr.length || sge.addr - mr.iova > mr.length - sge.length) {
    return "is of an MR that does not cover those bytes: use the key of one that does";
  }
  if (is_written && !(mr.access & IBV_ACCESS_LOCAL_WRITE)) {
    return "is of an MR that the device may not write: register it with IBV_ACCESS_LOCAL_WRITE";
  }
  bytes.begin = mr.start + (sge.addr - mr.iova);
  bytes.end = bytes.begin + sge.length;
  return nullptr;
}

}  // namespace verbsd::shim
