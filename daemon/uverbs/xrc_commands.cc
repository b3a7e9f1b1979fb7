#include "daemon/uverbs/session.h"
#include "datapath/os/log.h"
#include "verbs_shim/abi/own_commands.h"

namespace verbsd::daemon {
namespace {

constexpr const char* kShareOneWorker =
    "for processes to share XRC target QPs, set workers.count to 1";

// Like a QP's number it is random, and maps to its worker. So it is unique in the whole domain.
uint32_t NewSrqNumber(const Pause& pause, const datapath::XrcDomain& domain) {
  constexpr int kTries = 1 << 16;
  for (int tried = 0; tried < kTries; ++tried) {
    const uint32_t number = Random() & wire::kQpNumberMask;
    if (number != 0 && number % pause->mailbox.worker_count() == pause.worker().index() &&
        domain.FindSrq(number) == nullptr) {
      return number;
    }
  }
  Refuse(ENOMEM, "no SRQ number is free");
}

}  // namespace

void VerbsSession::OpenXrcd(Exchange& exchange) {
  const auto command = exchange.Read<abi::OpenXrcd>();
  XrcDomains* domains = device_.xrc_domains();
  if (domains == nullptr) Refuse(EOPNOTSUPP, "iWARP has no XRC");
  std::optional<XrcDomains::Name> name;
  if (command.fd != -1) name = {client_.uid, command.filesystem, command.inode};
  const auto xrcd =
      std::make_shared<Xrcd>(Xrcd{domains->Open(name, command.oflags, worker_.index())});
  exchange.Respond(xrcds_.Add(xrcd));
  // Many programs name a file and share nothing, so this is not refused.
  if (xrcd->domain->first_worker != worker_.index()) {
    Log(Severity::kWarning, name_,
        ": another worker's context has this XRC domain open too, and the target QPs of each "
        "cannot reach the other's SRQs: ",
        kShareOneWorker);
  }
}

void VerbsSession::CloseXrcd(Exchange& exchange) {
  xrcds_.Remove(exchange.Read<ib_uverbs_close_xrcd>().xrcd_handle);
}

void VerbsSession::MakeXrcSrq(Exchange& exchange) {
  const auto command = exchange.Read<abi::MakeXrcSrq>();
  const auto& xrcd = xrcds_.Get(command.xrcd_handle);
  const auto& cq = cqs_.Get(command.cq_handle);
  Srq& srq = srqs_.GetUnused(command.srq_handle);
  if (srq.xrcd) Refuse(EINVAL, "the SRQ is in an XRC domain already");
  const Pause pause(worker_);
  datapath::XrcDomain& domain = xrcd->domain->parts.Get(pause);
  const uint32_t number = NewSrqNumber(pause, domain);
  srq.membership = {pause, std::make_unique<datapath::XrcSrq>(domain, number, srq.queue.Get(pause),
                                                              cq->Get(pause))};
  srq.xrcd = xrcd;
  srq.cq = cq;
  exchange.Respond(number);
}

void VerbsSession::CreateXrcTarget(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_open_qp>();
  const XrcDomain& domain = *xrcds_.Get(command.pd_handle)->domain;
  xrc_targets_.NextHandle();
  const Pause pause(worker_);
  AddXrcTarget(exchange, pause, command,
               domain.parts.Get(pause).CreateTarget(context_.Get(pause), NewQpNumber(pause)));
}

void VerbsSession::OpenQp(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_open_qp>();
  const XrcDomain& domain = *xrcds_.Get(command.pd_handle)->domain;
  if (command.qp_type != IBV_QPT_XRC_RECV) Refuse(EINVAL, "only an XRC target QP can be opened");
  const wire::QpNumber number{command.qpn};
  const Pause pause(device_.workers().OfQp(number));
  datapath::XrcTarget* qp = domain.parts.Get(pause).FindTarget(number);
  if (qp == nullptr) Refuse(EINVAL, "the XRC domain has no QP 0x", absl::Hex(command.qpn));
  if (&pause.worker() != &worker_) {
    Refuse(EOPNOTSUPP, "QP 0x", absl::Hex(command.qpn), " is on another worker: ", kShareOneWorker);
  }
  AddXrcTarget(exchange, pause, command, *qp);
}

void VerbsSession::AddXrcTarget(Exchange& exchange, const Pause& pause,
                                const ib_uverbs_open_qp& command, datapath::XrcTarget& qp) {
  const auto target = std::make_shared<XrcTarget>();
  target->xrcd = xrcds_.Get(command.pd_handle);
  target->handle = {pause, std::make_unique<datapath::XrcTarget::Handle>(qp, context_.Get(pause),
                                                                         command.user_handle)};
  target->is_creator = target->handle.Get(pause).is_last();
  if (target->is_creator) GiveFaults(qp);
  exchange.Respond(ib_uverbs_create_qp_resp{.qp_handle = kFirstXrcTarget + xrc_targets_.Add(target),
                                            .qpn = ToInteger(qp.spec().number)});
}

void VerbsSession::DestroyXrcTarget(Exchange& exchange, uint32_t index) {
  const Pause pause(worker_);
  const datapath::XrcTarget::Handle& handle = xrc_targets_.Get(index)->handle.Get(pause);
  if (handle.is_last()) handle.qp().context().RefuseIfStalled();
  const uint32_t events = context_.Get(pause).RetireEvents(handle.events());
  xrc_targets_.Remove(index);
  exchange.Respond(ib_uverbs_destroy_qp_resp{.events_reported = events});
}

}  // namespace verbsd::daemon
