#include <sys/mman.h>
#include <sys/syscall.h>

#include <memory>
#include <optional>

#include "verbs_shim/abi/own_commands.h"
#include "verbs_shim/core/valgrind.h"
#include "verbs_shim/memory/mappings.h"
#include "verbs_shim/memory/pid_access.h"
#include "verbs_shim/memory/shared_pages.h"
#include "verbs_shim/verbs/command.h"

// ibv_reg_mr, and ibv_rereg_mr and ibv_advise_mr, which the rxe provider cannot send as writes.
namespace verbsd::shim {
namespace {

// Faults the pages in, as pinning would, so that a worker does not have to. Returns an errno:
// EFAULT unless the process may read all of them, and also write them if `write` is set.
int FaultIn(abi::PageRange pages, bool write) {
  const int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (RawSyscall(SYS_madvise, pages.begin, pages.size(), advice) == 0) return 0;
  // Linux has this advice since 5.14. A kernel that has it accepts it for an empty range.
  if (RawSyscall(SYS_madvise, pages.begin, 0, advice) == 0) return EFAULT;
  const int needed = PROT_READ | (write ? PROT_WRITE : 0);
  return MemoryMap().Within(pages).SizeAllowing(needed) == pages.size() ? 0 : EFAULT;
}

// libibverbs has checked the arguments, and updates the MR's other fields afterwards.
int Reregister(ibv_mr* mr, int flags, ibv_pd* pd, void* address, size_t length, int access) {
  const bool moves = (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
  const bool changes_pd = (flags & IBV_REREG_MR_CHANGE_PD) != 0;
  if (changes_pd && (pd == nullptr || pd->context != mr->context)) return errno = EINVAL;
  const auto start = reinterpret_cast<uint64_t>(moves ? address : mr->addr);
  const ib_uverbs_rereg_mr body{.mr_handle = mr->handle,
                                .flags = static_cast<uint32_t>(flags),
                                .start = start,
                                .length = moves ? length : mr->length,
                                .hca_va = start,
                                .pd_handle = changes_pd ? pd->handle : 0,
                                .access_flags = static_cast<uint32_t>(access)};
  ib_uverbs_rereg_mr_resp same_keys{};
  const int error = IssueFor(mr->context, IB_USER_VERBS_CMD_REREG_MR, body, same_keys);
  if (error != 0) errno = error;
  return error;
}

// The daemon keeps no translations, so all there is to prefetch is the pages themselves.
int Advise(ibv_pd* pd, ibv_advise_mr_advice advice, uint32_t flags, ibv_sge* list, uint32_t count) {
  if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) return EOPNOTSUPP;
  if ((flags & ~IBV_ADVISE_MR_FLAG_FLUSH) || count == 0) return EINVAL;
  const bool write = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
  const Device* device = Device::Of(pd->context);
  for (ibv_sge range : std::span(list, count)) {
    if (device != nullptr && device->is_checked()) range.lkey ^= Checker::kLkeyBit;
    const abi::LocateRange body{.range = range,
                                .pd_handle = pd->handle,
                                .access = write ? uint32_t{IBV_ACCESS_LOCAL_WRITE} : 0};
    uint64_t address = 0;
    if (const int error = IssueFor(pd->context, abi::LocateRange::kCode, body, address)) {
      return error;
    }
    if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT || range.length == 0) continue;
    // Without the flag a driver faults later, and so cannot report a failure.
    const int error = FaultIn(abi::PagesTouchedBy(address, range.length), write);
    if (error != 0 && (flags & IBV_ADVISE_MR_FLAG_FLUSH)) return error;
  }
  return 0;
}

}  // namespace

// Forwards a command that gives an MR its pages, and stores a Region for them in place of any
// other. `handle` is empty if the MR is new.
int Device::Register(Command& command, std::optional<uint32_t> handle, uint64_t start,
                     uint64_t length, uint32_t access) {
  std::unique_ptr<Region> region(new Region(connection_, placer_, start, length, access));
  if (region == nullptr) return ENOMEM;
  // As with pinning, the protection that counts for an ordinary MR is that at registration.
  if (!region->on_demand && start + length > start &&
      FaultIn(region->pages, (access & IBV_ACCESS_LOCAL_WRITE) != 0) != 0) {
    return EFAULT;
  }
  std::optional<MemoryMap> map;
  if (region->on_demand && map.emplace().fd() < 0) return errno;
  if (!std::exchange(pid_offered_, true)) OfferAccessByPid(connection_);
  const PageMove move(*region);
  if (const int error = Forward(command, 0, map ? map->fd() : region->file.get())) return error;
  if (!region->on_demand && (access & IBV_ACCESS_LOCAL_WRITE)) {
    TellValgrindOfWritableMr(start, length);
  }
  if (!handle) handle = command.response<ib_uverbs_reg_mr_resp>().mr_handle;
  // In this order, the old Region's shared pages are released without losing a write to the new.
  region->AddToIndex(*handle);
  delete mrs_.Get(*handle);
  return AddObject(mrs_, *handle, region.release(), IB_USER_VERBS_CMD_DEREG_MR);
}

int Device::RegMr(Command& command) {
  const auto body = command.body<ib_uverbs_reg_mr>();
  return Register(command, std::nullopt, body.start, body.length, body.access_flags);
}

int Device::ReregMr(Command& command) {
  const auto body = command.body<ib_uverbs_rereg_mr>();
  const Region* old = mrs_.Get(body.mr_handle);
  if (old == nullptr) return Forward(command);
  return Register(command, body.mr_handle, body.start, body.length,
                  (body.flags & IBV_REREG_MR_CHANGE_ACCESS) ? body.access_flags : old->access);
}

// ibv_rereg_mr calls through a private table, whose layout varies. But the context has a public
// copy of this entry, by which it is found, and of the next, which confirms it. If a later
// libibverbs differs in that, the verb stays unsupported.
void InstallMrOps(verbs_context& context) {
  context.advise_mr = Advise;
  const ibv_context_ops& copies = context.context.ops;
  if (copies._compat_rereg_mr == nullptr) return;
  auto* entry = reinterpret_cast<decltype(ibv_context_ops::_compat_rereg_mr)*>(context.priv);
  while (entry[0] != copies._compat_rereg_mr) ++entry;
  auto* const function = &Reregister;
  if (entry[1] == copies._compat_resize_cq) std::memcpy(entry, &function, sizeof function);
}

}  // namespace verbsd::shim
