#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "daemon/control/capacity.h"
#include "daemon/uverbs/session.h"
#include "datapath/os/log.h"
#include "datapath/os/posix.h"
#include "datapath/os/shared_file.h"
#include "verbs_shim/abi/own_commands.h"

namespace verbsd::daemon {
namespace {

// A device may ignore the flags in this range, relaxed ordering among them.
constexpr uint32_t kOptionalAccess = (IBV_ACCESS_OPTIONAL_FIRST << 10) - IBV_ACCESS_OPTIONAL_FIRST;
constexpr uint32_t kKnownAccess =
    (IBV_ACCESS_HUGETLB * 2 - 1) | verbs::kAccessFlushGlobal | kOptionalAccess;

void CheckAccess(uint32_t access) {
  if (access & verbs::kAccessFlushPersistent) Refuse(EOPNOTSUPP, "no memory is persistent");
  if (access & ~kKnownAccess) Refuse(EINVAL, "unknown access flags");
  if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
      !(access & IBV_ACCESS_LOCAL_WRITE)) {
    Refuse(EINVAL, "remote write and atomic access need IBV_ACCESS_LOCAL_WRITE");
  }
}

// Touching a page beyond the end of the file would raise SIGBUS, so it must be unable to shrink.
Mapping MapSharedPages(const UniqueFd& file, size_t size) {
  struct stat status {};
  struct statfs filesystem {};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(file.get(), &filesystem) != 0 ||
      filesystem.f_type != TMPFS_MAGIC || fstat(file.get(), &status) != 0 ||
      static_cast<size_t>(status.st_size) < size) {
    Refuse(EINVAL, "shared pages must be a sealed memfd that covers the region's whole pages");
  }
  return MapForClient(file.get(), size);
}

verbs::MemoryKey NewKey(const verbs::KeyTable& keys) {
  for (;;) {
    if (const verbs::MemoryKey key{Random()}; keys.IsFree(key)) return key;
  }
}

}  // namespace

void VerbsSession::AllocPd(Exchange& exchange) {
  const auto pd = std::make_shared<Pd>(Pd{.domain = pds_.NextHandle()});
  exchange.Respond(ib_uverbs_alloc_pd_resp{.pd_handle = pds_.Add(pd)});
}

void VerbsSession::AllocParentDomain(Exchange& exchange) {
  const auto& base = pds_.Get(exchange.Read<abi::AllocParentDomain>().pd_handle);
  const auto pd = std::make_shared<Pd>(Pd{base->domain, base->base ? base->base : base});
  exchange.Respond(ib_uverbs_alloc_pd_resp{.pd_handle = pds_.Add(pd)});
}

void VerbsSession::DeallocPd(Exchange& exchange) {
  pds_.Remove(exchange.Read<ib_uverbs_dealloc_pd>().pd_handle);
}

// Beyond a limit, or with no room for the mapping, this maps nothing, and the daemon reaches the
// same pages through /proc/PID/mem.
VerbsSession::SharedPages VerbsSession::SharePages(const UniqueFd& file, size_t size) const {
  if (!client_.WithinQuota(Resource::kSharedRegions) ||
      !client_.WithinQuota(Resource::kSharedMemory, size)) {
    return {};
  }
  try {
    return {client_.ChargeFor(Resource::kSharedRegions),
            client_.ChargeFor(Resource::kSharedMemory, static_cast<int64_t>(size)),
            MapSharedPages(file, size)};
  } catch (const std::system_error& failure) {
    if (failure.code().value() != ENOMEM) throw;
    Log(Severity::kWarning, name_, ": an MR does without shared pages: ", ExplainFailure(failure));
    return {};
  }
}

// Checks an MR, and prepares the way to its pages from the descriptor that the command carries.
verbs::Region VerbsSession::MakeRegion(Exchange& exchange, Mr& mr) {
  CheckAccess(mr.access);
  if (mr.length == 0 || mr.length > UINT64_MAX - std::max(mr.start, mr.iova)) {
    Refuse(EINVAL, "the range is empty, or wraps");
  }
  verbs::Region region{.pd = mr.pd->domain,
                       .access = mr.access,
                       .iova = (mr.access & IBV_ACCESS_ZERO_BASED) ? 0 : mr.iova,
                       .length = mr.length,
                       .start = {.address = mr.start}};
  if (mr.access & IBV_ACCESS_ON_DEMAND) {
    UniqueFd memory_map = TakeProcFile(exchange, "maps");
    const Pause pause(worker_);
    datapath::Context& context = context_.Get(pause);
    context.RefuseIfStalled();
    region.start.filter = &context.memory().gate().process().UseProtection(std::move(memory_map));
  } else if (!exchange.received_fds.empty()) {
    const abi::PageRange pages = abi::WholePages(mr.start, mr.length);
    mr.shared_pages = SharePages(exchange.TakeDescriptor(), pages.size());
    region.start.pages = {pages.begin, mr.shared_pages.mapping.bytes()};
  }
  return region;
}

void VerbsSession::RegMr(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_reg_mr>();
  const auto mr = std::make_shared<Mr>(Mr{.pd = pds_.Get(command.pd_handle),
                                          .access = command.access_flags,
                                          .start = command.start,
                                          .iova = command.hca_va,
                                          .length = command.length});
  const verbs::Region region = MakeRegion(exchange, *mr);
  const uint32_t handle = mrs_.Add(mr);

  const Pause pause(worker_);
  mr->key = NewKey(context_.Get(pause).keys());
  context_.Get(pause).keys().AddRegion(mr->key, region);
  exchange.Respond(ib_uverbs_reg_mr_resp{
      .mr_handle = handle, .lkey = ToInteger(mr->key), .rkey = ToInteger(mr->key)});
}

// This deregisters and registers in one pause, and keeps the key, as rxe does. A refusal leaves the
// MR as it was.
void VerbsSession::ReregMr(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_rereg_mr>();
  if (command.flags == 0) Refuse(EINVAL, "there is nothing to change");
  if (command.flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) Refuse(EOPNOTSUPP, "unknown flags");
  Mr& mr = *mrs_.Get(command.mr_handle);
  const bool moves = (command.flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
  if (!moves && mr.revoked && mr.revoked->pages.range_count() != 0) {
    Refuse(EFAULT, "some of the region's memory has been unmapped");
  }
  Mr changed{
      .pd = (command.flags & IBV_REREG_MR_CHANGE_PD) ? pds_.Get(command.pd_handle) : mr.pd,
      .key = mr.key,
      .access = (command.flags & IBV_REREG_MR_CHANGE_ACCESS) ? command.access_flags : mr.access,
      .start = moves ? command.start : mr.start,
      .iova = moves ? command.hca_va : mr.iova,
      .length = moves ? command.length : mr.length};
  const verbs::Region region = MakeRegion(exchange, changed);
  {
    const Pause pause(worker_);
    CatchUp(pause, mr.key);
    context_.Get(pause).keys().RemoveRegion(mr.key);
    context_.Get(pause).keys().AddRegion(mr.key, region);
  }
  mr = std::move(changed);
  exchange.Respond(ib_uverbs_rereg_mr_resp{.lkey = ToInteger(mr.key), .rkey = ToInteger(mr.key)});
}

// The errors are those that mlx5 gives for ibv_advise_mr.
void VerbsSession::LocateRange(Exchange& exchange) {
  const auto command = exchange.Read<abi::LocateRange>();
  const uint32_t pd = pds_.Get(command.pd_handle)->domain;
  const verbs::MemoryKey key{command.range.lkey};
  const Pause pause(worker_);
  const verbs::KeyTable& keys = context_.Get(pause).keys();
  const verbs::Region* region = keys.FindRegion(key);
  if (region == nullptr || !(region->access & IBV_ACCESS_ON_DEMAND)) {
    Refuse(ENOENT, "the key names no on-demand region");
  }
  if (region->pd != pd) Refuse(EPERM, "the region is in another PD");
  if (command.access & ~region->access) Refuse(EPERM, "the region does not allow that access");
  const auto found = keys.Local(pd, key, command.range.addr, command.range.length, command.access);
  if (!found) Refuse(EFAULT, "the range does not lie within the region");
  exchange.Respond(found->address);
}

// A worker flushes its writes before it pauses, and none has stalled, so the daemon never touches
// the memory after this.
void VerbsSession::DeregMr(Exchange& exchange) {
  const uint32_t handle = exchange.Read<ib_uverbs_dereg_mr>().mr_handle;
  const verbs::MemoryKey key = mrs_.Get(handle)->key;
  {
    const Pause pause(worker_);
    CatchUp(pause, key);
    context_.Get(pause).keys().RemoveRegion(key);
  }
  mrs_.Remove(handle);
}

// Only a stalled access is under way during a pause. To have none is all that kAwaitAccesses
// asks for.
void VerbsSession::ChangePages(Exchange& exchange) {
  Mr& mr = *mrs_.Get(static_cast<uint32_t>(exchange.request.argument));
  const auto pages = exchange.Read<abi::PageRange>();
  SharedPages unmap_after_pause;
  const Pause pause(worker_);
  context_.Get(pause).RefuseIfStalled();
  if (exchange.request.call == abi::Call::kUnsharePages) {
    unmap_after_pause = std::move(mr.shared_pages);
    context_.Get(pause).keys().UnshareRegion(mr.key);
  } else if (exchange.request.call == abi::Call::kRevokePages) {
    RevokePages(pause, mr, pages);
  } else if (exchange.request.call == abi::Call::kRestorePages && mr.revoked) {
    mr.revoked->pages.Restore(pages);
  }
}

// Each revoked range after the first is charged as an MR. Past the limit, all pages are revoked.
void VerbsSession::RevokePages(const Pause& pause, Mr& mr, abi::PageRange pages) {
  if (mr.access & IBV_ACCESS_ON_DEMAND) Refuse(EINVAL, "an on-demand region follows its addresses");
  CatchUp(pause, mr.key);
  if (!mr.revoked) {
    mr.revoked =
        std::make_unique<Revocations>(Revocations{.charge = client_.ChargeFor(Resource::kMrs, 0)});
    context_.Get(pause).keys().FilterRegion(mr.key, mr.revoked->pages);
  }
  Revocations& revoked = *mr.revoked;
  revoked.pages.Revoke(pages);
  const int64_t more =
      static_cast<int64_t>(revoked.pages.range_count()) - 1 - revoked.charge.amount();
  if (more <= 0) return;
  if (!client_.WithinQuota(Resource::kMrs, more)) return revoked.pages.Revoke({0, UINT64_MAX});
  revoked.charge.Add(more);
}

// The client chooses both the descriptor and the guard's address, so either step can stall.
void VerbsSession::UsePid(Exchange& exchange) {
  const auto proof = std::make_shared<UniqueFd>(TakeProcFile(exchange, "mem"));
  const auto proven = std::make_shared<bool>(false);
  const Pause pause(worker_);
  datapath::Context& context = context_.Get(pause);
  context.RefuseIfStalled();
  const std::array secret{Random(), Random(), Random(), Random()};
  context.memory().gate().Run(
      [=, pid = client_.pid, guard = exchange.request.argument](datapath::ProcessMemory& process) {
        std::array<uint32_t, 4> seen{};
        const auto address = static_cast<off_t>(reinterpret_cast<uintptr_t>(secret.data()));
        *proven = pread(proof->get(), seen.data(), sizeof seen, address) > 0 && seen == secret;
        if (*proven) process.UsePid(pid, guard);
      });
  context.RefuseIfStalled();
  if (!*proven) Refuse(EPERM, "the descriptor is not the daemon's own memory");
}

void VerbsSession::OnPlacementFailed(Exchange& exchange) {
  const Pause pause(worker_);
  datapath::Context& context = context_.Get(pause);
  context.RefuseIfStalled();
  context.Count(DeviceCounter::kMemoryFaults);
  datapath::Qp* qp =
      pause->scheduler.FindQp(static_cast<wire::QpNumber>(exchange.request.argument));
  if (qp == nullptr || &qp->context() != &context) return;
  qp->OnFailure(IBV_WC_LOC_PROT_ERR, verbs::kBadScatterList);
  qp->state_machine().Fail();
}

void VerbsSession::AllocMw(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_alloc_mw>();
  if (command.mw_type != IBV_MW_TYPE_1 && command.mw_type != IBV_MW_TYPE_2) {
    Refuse(EINVAL, "a window is of type 1 or 2");
  }
  const auto mw = std::make_shared<Mw>(Mw{.pd = pds_.Get(command.pd_handle)});
  const uint32_t handle = mws_.Add(mw);

  const Pause pause(worker_);
  mw->key = NewKey(context_.Get(pause).keys());
  context_.Get(pause).keys().AddWindow(mw->key, mw->pd->domain,
                                       static_cast<ibv_mw_type>(command.mw_type));
  exchange.Respond(ib_uverbs_alloc_mw_resp{.mw_handle = handle, .rkey = ToInteger(mw->key)});
}

void VerbsSession::DeallocMw(Exchange& exchange) {
  const uint32_t handle = exchange.Read<ib_uverbs_dealloc_mw>().mw_handle;
  const Pause pause(worker_);
  CatchUp(pause, mws_.Get(handle)->key);
  context_.Get(pause).keys().RemoveWindow(mws_.Remove(handle)->key);
}

}  // namespace verbsd::daemon
