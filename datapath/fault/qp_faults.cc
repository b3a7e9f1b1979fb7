#include "datapath/fault/qp_faults.h"

#include <algorithm>

namespace verbsd::datapath {
namespace {

using verbs::Direction;
using verbs::Traffic;

// The queue in front of a rate limit. It is shorter than the usual ACK timeout of 67 ms.
constexpr Duration kLongestQueue = std::chrono::milliseconds(50);

Traffic TrafficOf(const verbs::SendRequest& request) {
  if (request.is_send()) return Traffic::kSend;
  if (request.is_write()) return Traffic::kWrite;
  if (request.is_atomic()) return Traffic::kAtomic;
  return request.operation == verbs::Operation::kRead ? Traffic::kRead : Traffic::kOther;
}

}  // namespace

QpFaults::Binding::Binding(std::shared_ptr<Fault> covering) : fault(std::move(covering)) {
  const uint64_t seed = fault->spec().seed.value_or(0), ordinal = fault->NextQpOrdinal();
  for (uint64_t direction = 0; direction < choices.size(); ++direction) {
    std::seed_seq sequence{seed, seed >> 32, ordinal, direction};
    choices[direction].seed(sequence);
  }
}

bool QpFaults::Replace(const Faults& faults) {
  std::list<Binding> former = std::exchange(bindings_, {});
  auto next = former.begin();
  for (const auto& fault : faults) {
    while (next != former.end() && next->fault->id() < fault->id()) ++next;
    if (next != former.end() && next->fault == fault) {
      bindings_.splice(bindings_.end(), former, next++);
    } else {
      bindings_.emplace_back(fault);
    }
  }
  if (faults.empty()) next_send_.reset();
  return std::ranges::any_of(
      former, [](const Binding& gone) { return gone.fault->spec().delays_packets(); });
}

// A WR that sets a fault off waits for those before it and then for the fault, so that it is always
// the first to meet it.
std::optional<ibv_wc_status> QpFaults::OnSend(const verbs::SendRequest& request,
                                              bool is_behind_others) {
  if (!next_send_) {
    const wire::Flow* flow = type_ == IBV_QPT_UD ? request.datagram.flow : nullptr;
    next_send_ = PlanFor(TrafficOf(request), flow != nullptr ? flow->destination : ends_().peer);
  }
  Plan& plan = *next_send_;
  std::erase_if(plan.set_off,
                [](const auto& fault) { return fault->state() != Fault::State::kArmed; });
  if (plan.set_off.empty()) {
    const ibv_wc_status status = plan.status;
    next_send_.reset();
    return status;
  }
  if (!is_behind_others && !std::exchange(plan.is_announced, true)) {
    for (const auto& fault : plan.set_off) fault->PullTrigger(qp_);
  }
  return std::nullopt;
}

Failure<ibv_wc_status> QpFaults::OnReceive() {
  const Plan plan = PlanFor(Traffic::kReceive, ends_().peer);
  for (const auto& fault : plan.set_off) fault->PullTrigger(qp_);
  return plan.status != IBV_WC_SUCCESS ? plan.status : Failure<ibv_wc_status>();
}

QpFaults::Plan QpFaults::PlanFor(Traffic traffic, const wire::IpAddress& peer) {
  Plan plan;
  for (const Binding& binding : bindings_) {
    Fault& fault = *binding.fault;
    const FaultSpec& spec = fault.spec();
    const bool is_aimed = spec.opcode ? spec.opcode == traffic : traffic != Traffic::kReceive;
    if (!is_aimed || !spec.AimsAt(peer)) continue;
    if (fault.state() == Fault::State::kArmed) {
      if (fault.IsSetOff()) plan.set_off.push_back(binding.fault);
    } else if (fault.state() == Fault::State::kActive && spec.kind == FaultSpec::Kind::kStatus &&
               TakeTurn(fault)) {
      Hit(fault, DeviceCounter::kFaultStatuses);
      plan.status = spec.status;
    }
  }
  return plan;
}

// A fault that has had its one turn can go, unless that would cut its delay short.
bool QpFaults::TakeTurn(Fault& fault) {
  if (!fault.TakeTurn()) return false;
  if (fault.spec().nth && !fault.spec().delays_packets()) fault.PullTrigger(qp_);
  return true;
}

verbs::Fate QpFaults::OnFpdu(Time now, Direction direction, Traffic traffic, size_t size) {
  return OnPacket(now, {direction, traffic, size, ends_(), true, true});
}

QpFaults::Verdict QpFaults::OnPacket(Time now, const Packet& packet) {
  constexpr double kSilencingLoss = 0.3;
  constexpr Duration kLongDelay = std::chrono::milliseconds(10);
  Verdict verdict{{.due = now}};
  for (Binding& binding : bindings_) {
    if (verdict.lost || !Meets(binding, packet)) continue;
    const FaultSpec& spec = binding.fault->spec();
    if (spec.is_outage()) {
      Hit(*binding.fault, DeviceCounter::kFaultPartitioned);
      verdict.lost = true;
    } else if (TakeTurn(*binding.fault)) {
      Impair(binding, packet, verdict);
    }
    const bool can_silence = spec.is_outage() || spec.drop + spec.corrupt >= kSilencingLoss;
    if (can_silence && (verdict.lost || verdict.corrupted)) silenced_at_ = now;
  }
  if (verdict.due - now > kLongDelay) held_up_at_ = now;
  return verdict;
}

void QpFaults::AddTo(Evidence& evidence) const {
  if (evidence.evident) return;
  if (silenced_at_ >= evidence.since) evidence.evident = Cause::kInjected;
  if (held_up_at_ >= evidence.since) evidence.by_elimination = Cause::kInjected;
}

// An outage's opcode says only which WR starts it.
bool QpFaults::Meets(Binding& binding, const Packet& packet) {
  Fault& fault = *binding.fault;
  const FaultSpec& spec = fault.spec();
  if (fault.state() != Fault::State::kActive || !spec.AimsAt(packet.ends.peer) ||
      spec.direction.value_or(packet.direction) != packet.direction) {
    return false;
  }
  if (spec.kind != FaultSpec::Kind::kPackets) return spec.is_outage();
  if (spec.opcode.value_or(packet.traffic) != packet.traffic) return false;
  if (packet.direction == Direction::kIn) return !fault.HasSender(packet.ends.peer_number);
  if (binding.sender != packet.ends.own_number) {
    fault.RemoveSender(std::exchange(binding.sender, packet.ends.own_number));
    fault.AddSender(binding.sender);
  }
  return true;
}

void QpFaults::Impair(Binding& binding, const Packet& packet, Verdict& verdict) {
  using enum DeviceCounter;
  Fault& fault = *binding.fault;
  const FaultSpec& spec = fault.spec();
  std::minstd_rand& choices = binding.choices[static_cast<size_t>(packet.direction)];
  const auto happens = [&](double probability, DeviceCounter counter) {
    const bool chosen = std::bernoulli_distribution(probability)(choices);
    if (chosen) Hit(fault, counter);
    return chosen;
  };
  verdict.lost = happens(spec.drop, kFaultDropped);
  if (verdict.lost) return;
  verdict.corrupted |= happens(spec.corrupt, kFaultCorrupted);
  verdict.duplicated |= happens(spec.duplicate, kFaultDuplicated);
  verdict.reordered |= happens(spec.reorder, kFaultReordered);
  verdict.marked |= happens(packet.is_ecn_capable ? spec.ecn : 0, kFaultMarked);
  if (!spec.delays_packets()) return;

  verdict.delayed_by = binding.fault;
  std::uniform_int_distribution jitter(-spec.jitter.count(), spec.jitter.count());
  const Duration delay = std::max(spec.delay + Duration(jitter(choices)), Duration{});
  if (spec.bits_per_second != 0) {
    const auto passed = fault.Throttle(verdict.due, packet.direction, packet.size,
                                       packet.is_in_stream ? Duration::max() : kLongestQueue);
    Hit(fault, passed ? kFaultThrottled : kFaultDropped);
    verdict.lost = !passed;
    if (!passed) return;
    verdict.due = *passed;
  }
  if (delay != Duration{}) Hit(fault, kFaultDelayed);
  verdict.due += delay;
}

void QpFaults::Hit(Fault& fault, DeviceCounter counter) {
  fault.CountHit();
  counters_.Add(counter);
}

}  // namespace verbsd::datapath
