#include "datapath/queues/qp.h"

#include "datapath/queues/scheduler.h"
#include "datapath/queues/srq.h"
#include "protocol/verbs/names.h"

namespace verbsd::datapath {
namespace {

constinit verbs::NoQueue no_queue;

std::array<abi::RingLayout, 2> LayOut(const Qp::Spec& spec) {
  if (spec.type == IBV_QPT_XRC_RECV) return {};
  const ibv_qp_cap& wanted = spec.capacity;
  const size_t tail =
      std::max<size_t>(wanted.max_send_sge * sizeof(ibv_sge), wanted.max_inline_data);
  const abi::RingLayout send = LayOutRing(wanted.max_send_wr, sizeof(abi::SendEntry) + tail);
  if (spec.srq != nullptr || spec.type == IBV_QPT_XRC_SEND) {
    return {send, {.offset = static_cast<uint32_t>(send.size())}};
  }
  return {send, LayOutReceiveRing(wanted.max_recv_wr, wanted.max_recv_sge, send.size())};
}

}  // namespace

Qp::Qp(Context& context, const Spec& spec)
    : context_(&context),
      spec_(spec),
      events_{spec.user_handle},
      layouts_(LayOut(spec)),
      block_(layouts_[0].slots == 0
                 ? nullptr
                 : std::make_unique<Arena::Block>(context.arena(),
                                                  layouts_[1].offset + layouts_[1].size())),
      empty_ring_(block_ ? nullptr : std::make_unique<abi::RingHeader>()),
      send_ring_(context,
                 {block_ ? static_cast<void*>(block_->data()) : empty_ring_.get(), layouts_[0]},
                 spec.type, spec.opcodes) {
  context.scheduler().Add(*this);
  if (!block_) return;

  ibv_qp_cap& capacity = spec_.capacity;
  capacity.max_send_wr = layouts_[0].slots;
  capacity.max_recv_wr = layouts_[1].slots;
  capacity.max_inline_data = std::min<uint32_t>(
      layouts_[0].stride - uint32_t{sizeof(abi::SendEntry)}, verbs::kMaxInlineData);
  if (layouts_[1].slots != 0) {
    receive_ring_.emplace(context, abi::RingView(block_->data(), layouts_[1]));
  }
  context.SetQp(spec.handle, this);
}

Qp::~Qp() {
  context_->scheduler().Remove(*this);
  if (block_) context_->SetQp(spec_.handle, nullptr);
}

verbs::QpParts Qp::Parts() {
  const bool has_srq = spec_.srq != nullptr;
  verbs::ReceiveQueue* receives = spec_.srq;
  if (receive_ring_) receives = &*receive_ring_;
  const auto cq = [](Cq* or_null) -> verbs::CompletionQueue& {
    if (or_null == nullptr) return no_queue;
    return *or_null;
  };
  return {.number = spec_.number,
          .type = spec_.type,
          .signal_all = spec_.signal_all,
          .shares_receive_queue = has_srq || spec_.type == IBV_QPT_XRC_RECV,
          .domain = {context_->memory(), context_->keys(), spec_.pd},
          .receive_pd = has_srq ? spec_.srq->pd() : spec_.pd,
          .send_queue = send_ring_,
          .receive_queue = receives != nullptr ? *receives : no_queue,
          .send_cq = cq(spec_.send_cq),
          .receive_cq = cq(spec_.receive_cq),
          .owner = *this,
          .counters = context_->device().counters.port};
}

const RingReader* Qp::receives() const {
  if (receive_ring_) return &receive_ring_->reader();
  return spec_.srq != nullptr ? &spec_.srq->receives() : nullptr;
}

std::string Qp::Name() const {
  std::string name = absl::StrCat("QP 0x", absl::Hex(ToInteger(spec_.number)));
  if (peer().empty()) return name;
  absl::StrAppend(&name, " to ", peer());
  if (const uint32_t peer_qp = state_machine_->attributes().dest_qp_num) {
    absl::StrAppend(&name, " QP 0x", absl::Hex(peer_qp));
  }
  return name;
}

// Whoever is capturing wants to see packets, and faults need them too.
Qp* Qp::DirectPeer() const {
  if (context_->capture().is_on() || state_machine_->faults() != nullptr) return nullptr;
  Qp* peer = LocalPeer();
  if (peer == nullptr || peer->context_->is_closed()) return nullptr;
  return peer->state_machine_->faults() == nullptr ? peer : nullptr;
}

// A WR may have been waiting for a fault that it set off, so the QP gets a turn in any case.
void Qp::SetFaults(const Faults& faults) {
  const bool had_faults = state_machine_->faults() != nullptr;
  if (!had_faults && faults.empty()) return;
  if (!faults_) {
    faults_ = std::make_unique<QpFaults>(
        spec_.number, spec_.type, [this] { return ends(); }, context_->device().counters.device);
  }
  if (faults_->Replace(faults)) HurryDelayed();
  if (had_faults == faults.empty()) UseFaults(had_faults ? nullptr : faults_.get());
  Wake();
}

uint32_t Qp::Run(Time now, uint32_t budget, bool urgent) {
  if (context_->is_stalled()) {
    Suspend(/*interrupted=*/false);
    return 0;
  }
  // Even an urgent turn must not complete a WR whose data is not yet in the peer's memory.
  if (stalled_peer_) return 0;
  const Capture::QpScope scope(context_->capture(), subject());
  const uint32_t posted_before = requests().posted();
  uint32_t used = 0;
  if (Qp* peer = DirectPeer()) {
    const bool was_stalled = peer->context_->is_stalled();
    if (!was_stalled) {
      used = state_machine_->TransferDirectly(peer->state_machine(), budget);
      context_->scheduler().StartPolling(*peer->context_);
      peer->AfterActivity();
    }
    // An urgent turn sends packets instead, which wait at the peer.
    const bool must_wait = peer->context_->is_stalled() && (!urgent || !was_stalled);
    if (must_wait && peer->context_ != context_) {
      state_machine_->OnSuspended();
      stalled_peer_ = !was_stalled;
      ListHook<HeldByPeer>::unlink();
      peer->context_->waiting_peers().push_back(*this);
    }
    if (must_wait || context_->is_stalled()) {
      state_machine_->AllowPackets();
      context_->memory().ForgetReadAhead();
      AfterActivity();
      return used;
    }
  }
  if (urgent) {
    if (used < budget) state_machine_->AllowPackets();
    state_machine_->BypassSharedWindow(budget);
  }
  used += state_machine_->Transmit(now, budget);
  if (requests().posted() != posted_before) context_->OnPosted(requests().posted() - posted_before);
  if (used < budget) context_->memory().ForgetReadAhead();
  if (used < budget && requests().is_idle() && !ListHook<Runnable>::is_linked()) {
    ListHook<Active>::unlink();
  }
  AfterActivity();
  return used;
}

// The interrupted QP resumes first, because the result of the stalled writes is for it.
void Qp::Suspend(bool interrupted) {
  state_machine_->OnSuspended();
  interrupted_ |= interrupted && !moved_into_stall_;
  ListHook<Held>::unlink();
  interrupted_ ? context_->held_qps().push_front(*this) : context_->held_qps().push_back(*this);
}

// The end of the old context's stall will not resume the QP, so its timer must.
void Qp::MoveTo(Context& context) {
  const bool was_runnable = ListHook<Runnable>::is_linked();
  if (ListHook<Held>::is_linked()) ResumeLater();
  ListHook<Runnable>::unlink();
  ListHook<Active>::unlink();
  ListHook<Held>::unlink();
  context_ = &context;
  interrupted_ = false;
  moved_into_stall_ = context.is_stalled();
  if (was_runnable) Wake();
}

void Qp::OnWritesLost() {
  if (!interrupted_) return;
  state_machine_->WithholdAcks();
  FailForLostWrites();
}

// The writes' requests have been taken for done, so there is no WR left to blame.
void Qp::FailForLostWrites() {
  FailFatally(IBV_WC_LOC_PROT_ERR, "a write to memory stalled, and then failed");
}

void Qp::FailFatally(ibv_wc_status status, const char* why) {
  if (state_machine_->state() == IBV_QPS_ERR) return;
  OnFailure(status, why);
  state_machine_->Fail(status);
  OnEvent(IBV_EVENT_QP_FATAL);
}

// The QP's turn sets its timer again.
void Qp::Resume(StallEnd end) {
  if (std::exchange(interrupted_, false) && end == StallEnd::kAtomicPutOff) return ResumeLater();
  resumes_at_ = kNever;
  moved_into_stall_ = false;
  DeliverHeld();
  Wake();
}

// To try the atomic again at once would keep the context stalled, and its other QPs waiting.
void Qp::ResumeLater() {
  resumes_at_ = Now() + StallDetector::kPatience;
  context_->loop().timers().ArmBy(*this, resumes_at_);
}

void Qp::OnPeerResumed(StallEnd end) {
  if (std::exchange(stalled_peer_, false)) {
    if (end == StallEnd::kAtomicPutOff) return ResumeLater();
    if (end == StallEnd::kLostWrites) FailForLostWrites();
  }
  Wake();
}

// The QP goes on with packets, and so finds that its peer is gone.
void Qp::OnPeerClosed() {
  if (std::exchange(stalled_peer_, false)) state_machine_->RestartTransfer();
  Wake();
}

void Qp::OnExpiry(Time now) {
  if (context_->is_stalled()) return Suspend(/*interrupted=*/false);
  if (now >= resumes_at_) return Resume(StallEnd::kDone);
  const Capture::QpScope scope(context_->capture(), subject());
  state_machine_->OnTimer(now);
  context_->memory().ForgetReadAhead();
  AfterActivity();
}

void Qp::AfterActivity() {
  const bool corrupt = requests().corrupt() || (receive_ring_ && receive_ring_->reader().corrupt());
  if (corrupt && state_machine_->state() != IBV_QPS_ERR) {
    state_machine_->Fail();
    OnEvent(IBV_EVENT_QP_FATAL);
  }
  // A message whose completion was lost must still be placed before the program frees its buffer.
  context_->memory().payloads().Publish(abi::PayloadRing::kNoCompletion);
  watch_.AfterActivity(context_->loop().now(), requests().released(), requests().is_idle());
  if (context_->is_stalled()) return Suspend(/*interrupted=*/true);
  context_->ReportRemoteWrites();
  context_->loop().timers().ArmBy(*this, std::min(state_machine_->deadline(), resumes_at_));
}

void Qp::Wake() {
  if (!ListHook<Active>::is_linked()) context_->active_qps().push_back(*this);
  context_->scheduler().Schedule(*this);
}

void Qp::OnStateChange(ibv_qp_state state) {
  context_->capture().OnQp(subject(), Capture::Kind::kState, AsBytes(state));
  send_ring_.PublishState(state);
  // The WR that waited for a stalled peer is gone.
  if (state == IBV_QPS_ERR || state == IBV_QPS_RESET) stalled_peer_ = false;
}

void Qp::OnEvent(ibv_event_type event) {
  context_->capture().OnQp(subject(), Capture::Kind::kEvent, AsBytes(event));
  context_->RaiseAsyncEvent(events_, event);
}

void Qp::OnFailure(ibv_wc_status status, const verbs::Explanation& explanation) {
  const char* why = explanation.why;
  context_->capture().OnQp(subject(), Capture::Kind::kFailure,
                           {reinterpret_cast<const uint8_t*>(why), strlen(why)});
  watch_.OnFailure(status, explanation);
  // Only the responder can tell a wrong rkey, so the shim's checker cannot.
  if (status != IBV_WC_REM_ACCESS_ERR || std::string_view(why) == verbs::kInjectedFault) return;
  context_->ReportMisuse(
      abi::Finding::kKey,
      absl::StrCat("ibv_post_send: a remote access on ", Name(), " was refused (", why,
                   "): use the rkey, not the lkey, of an MR that is still registered, covers the "
                   "range and grants that access"));
}

void Qp::OnFirstSuccess() {
  if (const auto& witness = context_->client().witness) witness->OnTraffic();
}

}  // namespace verbsd::datapath
