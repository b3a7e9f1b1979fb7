#include "daemon/uverbs/session.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <filesystem>

#include "daemon/uverbs/qp_row.h"
#include "datapath/incident/causes.h"
#include "datapath/os/log.h"
#include "protocol/verbs/names.h"
#include "protocol/verbs/qp_attributes.h"
#include "verbs_shim/abi/own_commands.h"

namespace verbsd::daemon {
namespace {

constexpr uint32_t kExtended = IB_USER_VERBS_CMD_FLAG_EXTENDED;

std::string AccessNames(uint32_t access) {
  static constexpr std::array kNames{"local-write", "remote-write", "remote-read", "atomic",
                                     "mw-bind",     "zero-based",   "on-demand"};
  std::string names;
  for (size_t bit = 0; bit < kNames.size(); ++bit) {
    if (access & (1U << bit)) absl::StrAppend(&names, names.empty() ? "" : ",", kNames[bit]);
  }
  return names;
}

}  // namespace

// Access to any other file could block the worker for as long as the file's owner liked.
UniqueFd VerbsSession::TakeProcFile(Exchange& exchange, const char* name) {
  UniqueFd fd = exchange.TakeDescriptor();
  std::error_code ignored;
  struct statfs filesystem {};
  if (fstatfs(fd.get(), &filesystem) != 0 || filesystem.f_type != PROC_SUPER_MAGIC ||
      std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", fd.get()), ignored).filename() !=
          name) {
    Refuse(EINVAL, "the descriptor is not a process's ", name, " file");
  }
  return fd;
}

struct VerbsSession::Command {
  uint32_t code;
  const char* name;
  void (VerbsSession::*handler)(Exchange&);
  // Libraries probe for limits and features, so most refusals are not worth a warning.
  Severity on_refusal = Severity::kDebug;
};

const VerbsSession::Command* VerbsSession::FindCommand(uint32_t code) {
  using S = VerbsSession;
  static constexpr auto kCommands = std::to_array<Command>({
      {IB_USER_VERBS_CMD_GET_CONTEXT, "ibv_open_device", &S::GetContext},
      {IB_USER_VERBS_CMD_QUERY_DEVICE, "ibv_query_device", &S::QueryDevice},
      {IB_USER_VERBS_EX_CMD_QUERY_DEVICE | kExtended, "ibv_query_device_ex", &S::QueryDeviceEx},
      {IB_USER_VERBS_CMD_QUERY_PORT, "ibv_query_port", &S::QueryPort},
      {IB_USER_VERBS_CMD_ALLOC_PD, "ibv_alloc_pd", &S::AllocPd},
      {abi::AllocParentDomain::kCode, "ibv_alloc_parent_domain", &S::AllocParentDomain},
      {IB_USER_VERBS_CMD_DEALLOC_PD, "ibv_dealloc_pd", &S::DeallocPd},
      {IB_USER_VERBS_CMD_REG_MR, "ibv_reg_mr", &S::RegMr},
      {IB_USER_VERBS_CMD_REREG_MR, "ibv_rereg_mr", &S::ReregMr},
      {abi::LocateRange::kCode, "ibv_advise_mr", &S::LocateRange},
      {IB_USER_VERBS_CMD_DEREG_MR, "ibv_dereg_mr", &S::DeregMr},
      {IB_USER_VERBS_CMD_ALLOC_MW, "ibv_alloc_mw", &S::AllocMw},
      {IB_USER_VERBS_CMD_DEALLOC_MW, "ibv_dealloc_mw", &S::DeallocMw},
      {IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, "ibv_create_comp_channel", &S::CreateCompChannel},
      {IB_USER_VERBS_CMD_CREATE_CQ, "ibv_create_cq", &S::CreateCq},
      {IB_USER_VERBS_EX_CMD_CREATE_CQ | kExtended, "ibv_create_cq_ex", &S::CreateCqEx},
      {abi::EnableTimestamps::kCode, "ibv_create_cq_ex", &S::EnableTimestamps},
      {IB_USER_VERBS_CMD_RESIZE_CQ, "ibv_resize_cq", &S::ResizeCq},
      {IB_USER_VERBS_EX_CMD_MODIFY_CQ | kExtended, "ibv_modify_cq", &S::ModifyCq},
      {IB_USER_VERBS_CMD_DESTROY_CQ, "ibv_destroy_cq", &S::DestroyCq},
      {IB_USER_VERBS_CMD_CREATE_SRQ, "ibv_create_srq", &S::CreateSrq},
      {IB_USER_VERBS_CMD_MODIFY_SRQ, "ibv_modify_srq", &S::ModifySrq},
      {IB_USER_VERBS_CMD_QUERY_SRQ, "ibv_query_srq", &S::QuerySrq},
      {IB_USER_VERBS_CMD_DESTROY_SRQ, "ibv_destroy_srq", &S::DestroySrq},
      {IB_USER_VERBS_CMD_CREATE_QP, "ibv_create_qp", &S::CreateQp},
      {IB_USER_VERBS_EX_CMD_CREATE_QP | kExtended, "ibv_create_qp_ex", &S::CreateQpEx},
      {IB_USER_VERBS_CMD_MODIFY_QP, "ibv_modify_qp", &S::ModifyQp, Severity::kWarning},
      {IB_USER_VERBS_CMD_QUERY_QP, "ibv_query_qp", &S::QueryQp},
      {IB_USER_VERBS_CMD_DESTROY_QP, "ibv_destroy_qp", &S::DestroyQp},
      {abi::OpenXrcd::kCode, "ibv_open_xrcd", &S::OpenXrcd},
      {IB_USER_VERBS_CMD_CLOSE_XRCD, "ibv_close_xrcd", &S::CloseXrcd},
      {abi::MakeXrcSrq::kCode, "ibv_create_srq_ex", &S::MakeXrcSrq},
      {abi::kCreateXrcTarget, "ibv_create_qp_ex", &S::CreateXrcTarget},
      {IB_USER_VERBS_CMD_OPEN_QP, "ibv_open_qp", &S::OpenQp, Severity::kWarning},
      {IB_USER_VERBS_CMD_CREATE_AH, "ibv_create_ah", &S::CreateAh, Severity::kWarning},
      {IB_USER_VERBS_CMD_DESTROY_AH, "ibv_destroy_ah", &S::DestroyAh},
      {IB_USER_VERBS_CMD_ATTACH_MCAST, "ibv_attach_mcast", &S::AttachMcast, Severity::kWarning},
      {IB_USER_VERBS_CMD_DETACH_MCAST, "ibv_detach_mcast", &S::DetachMcast},
  });
  const auto* found = std::ranges::find(kCommands, code, &Command::code);
  return found == kCommands.end() ? nullptr : found;
}

void VerbsSession::ForEachTableButPds(auto visit) {
  size_t position = 0;
  std::apply([&](auto&... tables) { (visit(tables, ++position), ...); },
             std::tie(ahs_, mrs_, mws_, cqs_, srqs_, qps_, xrcds_, xrc_targets_));
}

// A forked child has its parent's objects in memory. A PD has no state, so the child gets one of
// its own under each handle. The other handles must go on naming nothing.
void VerbsSession::InheritHandles(const abi::HandleCounts& counts) {
  while (pds_.size() < counts[0]) pds_.Add(std::make_shared<Pd>(Pd{pds_.NextHandle()}));
  ForEachTableButPds([&](auto& table, size_t position) { table.Skip(counts[position]); });
}

abi::HandleCounts VerbsSession::CountHandles() {
  abi::HandleCounts counts{pds_.extent()};
  ForEachTableButPds([&](auto& table, size_t position) { counts[position] = table.extent(); });
  return counts;
}

VerbsSession::VerbsSession(EventLoop& loop, Device& device, datapath::Worker& worker,
                           const config::Settings& settings, FaultTable& faults, Client client,
                           Exchange& exchange)
    : loop_(loop),
      device_(device),
      worker_(worker),
      settings_(settings),
      fault_table_(faults),
      client_(std::move(client)),
      name_(absl::StrCat(device_.name(), ": ", client_.process().name)) {
  UniqueFd memory = TakeProcFile(exchange, "mem");
  if (!exchange.body.empty()) InheritHandles(exchange.Read<abi::HandleCounts>());
  const Pause pause(worker_);
  context_ = {pause, std::make_unique<datapath::Context>(
                         pause->services(), device_.On(pause), arena_, std::move(memory),
                         datapath::Context::Client{client_.process(), client_.run})};
  port_is_faulted_ = faults.IsPortDown(client_, device_);
  faults.AddTarget(*this);
  exchange.reply.is_checked = client_.run && client_.run->is_checked();
  device_.AddObserver(*this);
  exchange.borrowed_fds = {arena_.fd(), context_.Get(pause).doorbell_fd()};
}

VerbsSession::~VerbsSession() {
  std::vector<Interface::Membership> memberships;  // Leaving a group is too slow for a pause.
  const Pause pause(worker_);
  DestroyQueues(pause, kNever, memberships);
  context_ = {};
}

// The connection stays open until a stalled write has ended, because the program may reuse its
// memory then. That also keeps the stalled thread charged to the user.
std::optional<Duration> VerbsSession::Dismantle() {
  constexpr Duration kSlice = std::chrono::microseconds(250);
  constexpr Duration kStallCheck = std::chrono::milliseconds(10);
  std::vector<Interface::Membership> memberships;
  const Pause pause(worker_);
  if (!DestroyQueues(pause, Now() + kSlice, memberships)) return kSlice;
  const auto& stalled = context_.Get(pause).memory().gate().stalled_call();
  return stalled && stalled->is_running() ? std::optional(kStallCheck) : std::nullopt;
}

// The context is closed first, so that the worker never runs one that is partly destroyed.
bool VerbsSession::DestroyQueues(const Pause& pause, Time until,
                                 std::vector<Interface::Membership>& left) {
  membership_.Leave();
  context_.Get(pause).Close();
  while (Now() < until) {
    if (const auto qp = qps_.TakeLast()) {
      for (const auto& [group, attachment] : qp->groups) {
        LeaveGroup(pause, *qp, group);
        left.push_back(attachment.membership);
      }
    } else if (!xrc_targets_.TakeLast() && !srqs_.TakeLast() && !cqs_.TakeLast()) {
      if (channels_.empty()) return true;
      channels_.erase(channels_.begin());
    }
  }
  return false;
}

void VerbsSession::CatchUp(const Pause& pause, std::optional<verbs::MemoryKey> key) {
  pause->scheduler.CatchUp(context_.Get(pause), key);
}

void VerbsSession::Handle(Exchange& exchange) {
  const abi::Call call = exchange.request.call;
  if (call >= abi::Call::kUnsharePages && call <= abi::Call::kAwaitAccesses) {
    return ChangePages(exchange);
  }
  if (call == abi::Call::kUsePid) return UsePid(exchange);
  if (call == abi::Call::kPlacementFailed) return OnPlacementFailed(exchange);
  if (call == abi::Call::kCatchUp) return CatchUp(Pause(worker_), std::nullopt);
  if (call == abi::Call::kAskAboutCall) return AskAboutCall(exchange);
  if (call != abi::Call::kReportFinding) return ServeCommand(exchange);
  const auto [finding, text] = ReadFinding(exchange);
  context_.Get(Pause(worker_)).ReportMisuse(finding, text);
}

void VerbsSession::ServeCommand(Exchange& exchange) {
  const Command* command = nullptr;
  try {
    if (exchange.request.call != abi::Call::kUverbs) Refuse(EINVAL, "it is not for a device");
    const auto header = exchange.Read<ib_uverbs_cmd_hdr>();
    command = FindCommand(header.command);
    if (command == nullptr) Refuse(EOPNOTSUPP, "code 0x", absl::Hex(header.command));

    size_t claimed = header.in_words * size_t{4} - sizeof header;
    if (header.command & kExtended) {
      claimed =
          (header.in_words + exchange.Read<ib_uverbs_ex_cmd_hdr>().provider_in_words) * size_t{8};
      core_response_size_ = std::min(header.out_words * size_t{8}, abi::kMaxBody / 2);
    }
    if (claimed != exchange.body.size()) Refuse(EINVAL, "it is not as long as its header says");
    exchange.reply.error = ErrorOfCommand(command->code, command->name);
    if (exchange.reply.error != 0) return;
    (this->*command->handler)(exchange);
    exchange.reply.handles = CountHandles();
  } catch (const std::system_error& refusal) {
    repeats_command_ = refusal.code().value() == abi::kAskAgain;
    if (repeats_command_) throw;
    device_.Count(DeviceCounter::kRefusedCommands);
    if (command != nullptr && command->on_refusal == Severity::kWarning) {
      device_.incidents().File({.kind = datapath::Incident::Kind::kCall,
                                .cause = datapath::CauseOfRefusal(refusal.code().value()),
                                .process = client_.process(),
                                .event = command->name,
                                .finding = refusal.what()});
    } else {
      Log(Severity::kDebug, name_, ": ", command != nullptr ? command->name : "an unknown command",
          ": ", refusal.what());
    }
    throw;
  }
}

void VerbsSession::DescribeRings(Exchange& exchange, const datapath::Arena::Block& block,
                                 const std::array<abi::RingLayout, 2>& rings) {
  exchange.reply.arena_offset = block.offset();
  exchange.reply.arena_size = block.size();
  exchange.reply.rings = rings;
}

void VerbsSession::CountObjects(ObjectCounts& counts) const {
  counts["contexts"] += 1;
  counts["pds"] += pds_.size();
  counts["ahs"] += ahs_.size();
  counts["mrs"] += mrs_.size();
  counts["mws"] += mws_.size();
  counts["channels"] += channels_.size();
  counts["cqs"] += cqs_.size();
  counts["srqs"] += srqs_.size();
  counts["qps"] += qps_.size() + xrc_targets_.size();
  counts["xrcds"] += xrcds_.size();
}

// The listing omits lkeys and rkeys, since users paste it into bug reports.
void VerbsSession::List(Listing& listing) const {
  listing.contexts.push_back(client_.DescribeObject(device_.name(), {{"ctxn", number_}}));
  pds_.ForEach([&](uint32_t handle, const auto& pd) {
    // With a braced list here, GCC 12 warns falsely of an uninitialised variant.
    Row& row = listing.pds.emplace_back(client_.DescribeObject(device_.name(), {}));
    row.emplace_back("pdn", handle);
    row.emplace_back("users", static_cast<uint64_t>(pd.use_count() - 1));
  });
  srqs_.ForEach([&](uint32_t handle, const auto& srq) {
    const Constant type =
        srq->xrcd ? Constant{"XRC", IBV_SRQT_XRC} : Constant{"BASIC", IBV_SRQT_BASIC};
    listing.srqs.push_back(client_.DescribeObject(
        device_.name(), {{"srqn", handle}, {"type", type}, {"pdn", srq->pd->domain}}));
  });
  qps_.ForEach([&](uint32_t /*handle*/, const auto& qp) {
    const Pause pause(worker_);
    listing.qps.push_back(client_.DescribeObject(device_.name(), DescribeQp(qp->pair.Get(pause))));
  });
  xrc_targets_.ForEach([&](uint32_t /*handle*/, const auto& target) {
    const Pause pause(worker_);
    listing.qps.push_back(
        client_.DescribeObject(device_.name(), DescribeQp(target->handle.Get(pause).qp())));
  });
  cqs_.ForEach([&](uint32_t handle, const auto& owned) {
    const Pause pause(worker_);
    const datapath::Cq& cq = owned->Get(pause);
    listing.cqs.push_back(client_.DescribeObject(
        device_.name(), {{"cqn", handle},
                         {"cqe", cq.layout().slots - 1},
                         {"users", static_cast<uint64_t>(owned.use_count() - 1)},
                         {"worker", worker_.index()},
                         {"poll_ctx", config::NameOf(settings_.poll_context)},
                         {"events", cq.has_channel()},
                         {"adaptive_moderation", cq.is_adaptive()}}));
  });
  mrs_.ForEach([&](uint32_t handle, const auto& mr) {
    listing.mrs.push_back(client_.DescribeObject(
        device_.name(), {{"mrn", handle},
                         {"mrlen", mr->length},
                         {"access", AccessNames(mr->access)},
                         {"shared_pages", !mr->shared_pages.mapping.bytes().empty()}}));
  });
}

void VerbsSession::OnPortEvent(ibv_event_type event) {
  if (!port_is_faulted_ || event == IBV_EVENT_GID_CHANGE) RaisePortEvent(event);
}

void VerbsSession::RaisePortEvent(ibv_event_type event) {
  const Pause pause(worker_);
  datapath::EventSource port{.user_handle = verbs::kPortNumber};
  context_.Get(pause).RaiseAsyncEvent(port, event);
}

}  // namespace verbsd::daemon
