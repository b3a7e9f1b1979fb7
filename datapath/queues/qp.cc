#include "datapath/queues/qp.h"

#include <algorithm>

#include "datapath/net/port.h"
#include "datapath/os/log.h"
#include "datapath/queues/cq.h"
#include "datapath/queues/shortcut.h"
#include "datapath/queues/srq.h"
#include "datapath/worker/worker.h"
#include "protocol/verbs/names.h"

namespace verbsd::datapath {
namespace {

std::array<abi::RingLayout, 2> LayOut(const Qp::Spec& spec) {
  const ibv_qp_cap& wanted = spec.capacity;
  const size_t tail =
      std::max<size_t>(wanted.max_send_sge * sizeof(ibv_sge), wanted.max_inline_data);
  const abi::RingLayout send = LayOutRing(wanted.max_send_wr, sizeof(abi::SendEntry) + tail);
  if (spec.srq != nullptr) return {send, {.offset = static_cast<uint32_t>(send.size())}};
  return {send, LayOutReceiveRing(wanted.max_recv_wr, wanted.max_recv_sge, send.size())};
}

}  // namespace

Qp::Qp(Context& context, const Spec& spec)
    : context_(context),
      spec_(spec),
      events_{spec.user_handle},
      layouts_(LayOut(spec)),
      block_(context.arena(), layouts_[1].offset + layouts_[1].size()),
      send_ring_(context, {block_.data(), layouts_[0]}, spec.type, spec.opcodes) {
  ibv_qp_cap& capacity = spec_.capacity;
  capacity.max_send_wr = layouts_[0].slots;
  capacity.max_recv_wr = layouts_[1].slots;
  capacity.max_inline_data = std::min<uint32_t>(
      layouts_[0].stride - uint32_t{sizeof(abi::SendEntry)}, verbs::kMaxInlineData);

  verbs::ReceiveQueue* receive_queue = spec.srq;
  if (spec.srq == nullptr) {
    receive_queue = &receive_ring_.emplace(context, abi::RingView(block_.data(), layouts_[1]));
  }
  const verbs::QpParts parts{.number = spec.number,
                             .type = spec.type,
                             .signal_all = spec.signal_all,
                             .shares_receive_queue = spec.srq != nullptr,
                             .domain = {context.memory(), context.keys(), spec.pd},
                             .receive_pd = spec.srq != nullptr ? spec.srq->pd() : spec.pd,
                             .send_queue = send_ring_,
                             .receive_queue = *receive_queue,
                             .send_cq = *spec.send_cq,
                             .receive_cq = *spec.receive_cq,
                             .owner = *this,
                             .counters = context.port().counters()};
  if (spec.iwarp) {
    transport_ = std::make_unique<iwarp::QueuePair>(parts, context.worker().scratch());
  } else {
    transport_ = roce::QueuePair::Create(parts, context.port());
  }
  context_.SetQp(spec.handle, this);
  context_.worker().Add(*this);
}

Qp::~Qp() {
  const Tap::Turn turn(tap(), *this);
  CutTether();
  if (!spec_.iwarp) roce().SendHeldAck();
  if (const auto remains = spec_.iwarp ? std::nullopt : roce().remains()) {
    context_.port().time_wait().Add(context_.worker().now(), spec_.number, *remains);
  }
  context_.worker().Remove(*this);
  context_.SetQp(spec_.handle, nullptr);
}

Tap& Qp::tap() const { return context_.worker().tap(); }

uint32_t Qp::Run(Time now, uint32_t budget) {
  const Tap::Turn turn(tap(), *this);
  context_.memory().ForgetReadAhead();
  uint32_t used = TakeShortcut(*this, send_ring_, budget);
  used += transport_->Transmit(now, budget);
  send_ring_.set_closed(false);
  if (used < budget && requests().is_idle() && !ListHook<Qp>::is_linked()) {
    ListHook<Context>::unlink();
  }
  AfterActivity();
  return used;
}

void Qp::Settle() {
  const Tap::Turn turn(tap(), *this);
  roce().Settle();
  AfterActivity();
}

std::shared_ptr<Qp::Tether> Qp::Connect(std::unique_ptr<Stream> stream,
                                        const iwarp::Agreement& agreement, std::string peer,
                                        std::function<void()> on_cut) {
  stream->HandTo(*this);
  stream_peer_ = std::move(peer);
  auto tether = tether_ = std::make_shared<Tether>(Tether{this, std::move(on_cut)});
  iwarp()->Connect(context_.worker().now(), std::move(stream), agreement);
  return tether;
}

void Qp::OnStreamNews() {
  context_.worker().Attend(context_);  // Its application may be about to answer.
  Wake();
}

void Qp::CutTether() {
  if (const auto tether = std::exchange(tether_, nullptr)) {
    tether->qp = nullptr;
    tether->on_cut();
  }
}

void Qp::OnExpiry(Time now) {
  const Tap::Turn turn(tap(), *this);
  context_.memory().ForgetReadAhead();
  transport_->OnTimer(now);
  AfterActivity();
}

void Qp::AfterActivity() {
  const bool corrupt = send_ring_.corrupt() || (receive_ring_ && receive_ring_->reader().corrupt());
  if (corrupt && transport_->state() != IBV_QPS_ERR) {
    transport_->Fail();
    OnEvent(IBV_EVENT_QP_FATAL);
  }
  context_.worker().timers().ArmBy(*this, transport_->deadline());
}

void Qp::Wake() {
  if (!ListHook<Context>::is_linked()) context_.active_qps().push_back(*this);
  context_.worker().Schedule(*this);
}

void Qp::OnStateChange(ibv_qp_state state) {
  tap().OnQp(*this, Tap::Kind::kState, AsBytes(state));
  send_ring_.PublishState(state);
  if (state == IBV_QPS_ERR || state == IBV_QPS_RESET) CutTether();
}

void Qp::OnEvent(ibv_event_type event) {
  tap().OnQp(*this, Tap::Kind::kEvent, AsBytes(event));
  context_.Raise(events_, event);
}

std::string Qp::peer() const {
  if (spec_.iwarp || spec_.type == IBV_QPT_UD) return stream_peer_;
  return absl::StrCat(roce().path().destination.ToString(), " QP 0x",
                      absl::Hex(transport_->attributes().dest_qp_num));
}

void Qp::OnFailure(ibv_wc_status status, const char* why) {
  tap().OnQp(*this, Tap::Kind::kFailure, {reinterpret_cast<const uint8_t*>(why), strlen(why)});
  const std::string far_end = peer();
  Log(Severity::kWarning, context_.name(), ": QP 0x", absl::Hex(spec_.number),
      far_end.empty() ? "" : " to ", far_end, ": ", verbs::StatusName(status), ": ", why);
}

}  // namespace verbsd::datapath
