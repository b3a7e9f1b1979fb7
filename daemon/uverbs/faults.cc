#include <absl/strings/strip.h>

#include "daemon/uverbs/session.h"
#include "datapath/os/log.h"
#include "verbs_shim/abi/own_commands.h"

// How injected faults reach a device context and its objects.
namespace verbsd::daemon {

using datapath::FaultSpec;

// Each QP gets a pause of its own. An XRC target has the faults of the context that created it.
void VerbsSession::ForEachQp(auto visit) {
  qps_.ForEach([&](uint32_t, const auto& qp) { visit(qp->pair.Get(Pause(worker_))); });
  xrc_targets_.ForEach([&](uint32_t, const auto& target) {
    if (target->is_creator) visit(target->handle.Get(Pause(worker_)).qp());
  });
}

void VerbsSession::SetFaults(const datapath::Faults& faults) {
  faults_ = faults;
  if (context_.Get(Pause(worker_)).is_closed()) return;
  ForEachQp([&](datapath::Qp& qp) { GiveFaults(qp); });

  uint32_t calls = 0;
  for (const auto& fault : faults) {
    const auto* name = std::ranges::find(abi::kFastCallNames, fault->spec().call);
    if (name != abi::kFastCallNames.end()) calls |= 1U << (name - abi::kFastCallNames.begin());
  }
  context_.Get(Pause(worker_)).SetFaultyCalls(calls);

  const bool is_down = fault_table_.IsPortDown(client_, device_);
  if (std::exchange(port_is_faulted_, is_down) == is_down) return;
  if (is_down) device_.Count(DeviceCounter::kFaultPortDowns);
  if (device_.is_up()) RaisePortEvent(is_down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
}

void VerbsSession::GiveFaults(datapath::Qp& qp) const {
  const uint32_t number = ToInteger(qp.spec().number);
  datapath::Faults own = faults_;
  std::erase_if(own, [&](const auto& fault) {
    return fault->spec().kind == FaultSpec::Kind::kCall ||
           fault->spec().qp.value_or(number) != number;
  });
  qp.SetFaults(own);
}

size_t VerbsSession::Strike(const FaultSpec& spec, std::optional<wire::QpNumber> trigger) {
  const Pause pause(worker_);
  if (context_.Get(pause).is_closed()) return 0;
  const bool is_aimed = trigger || spec.qp || spec.peer;
  std::vector<datapath::Qp*> qps;
  ForEachQp([&](datapath::Qp& qp) {
    const uint32_t number = ToInteger(qp.spec().number);
    if (trigger ? qp.spec().number == trigger
                : spec.qp.value_or(number) == number && spec.AimsAt(qp.ends().peer)) {
      qps.push_back(&qp);
    }
  });

  if (spec.event == IBV_EVENT_DEVICE_FATAL) {
    has_failed_ = !is_aimed || !qps.empty();
    if (!has_failed_) return 0;
    Log(Severity::kWarning, name_, ": DEVICE_FATAL: ", verbs::kInjectedFault);
    context_.Get(pause).Close();
    return 1;
  }
  if (spec.event == IBV_EVENT_QP_FATAL) return FailQps(qps);
  std::vector<datapath::Cq*> cqs(qps.size());
  std::ranges::transform(qps, cqs.begin(), [&](const datapath::Qp* qp) {
    return spec.opcode == verbs::Traffic::kReceive ? qp->spec().receive_cq : qp->spec().send_cq;
  });
  if (!is_aimed) cqs_.ForEach([&](uint32_t, const auto& cq) { cqs.push_back(&cq->Get(pause)); });
  return FailCqs(cqs);
}

size_t VerbsSession::FailQps(std::vector<datapath::Qp*> qps) {
  std::erase_if(qps, [](const datapath::Qp* qp) {
    return qp->state_machine().state() == IBV_QPS_RESET ||
           qp->state_machine().state() == IBV_QPS_ERR;
  });
  for (datapath::Qp* qp : qps) qp->FailFatally(IBV_WC_WR_FLUSH_ERR, verbs::kInjectedFault);
  return qps.size();
}

// The QPs that use a CQ fail with it (IBTA 11.6.3.2).
size_t VerbsSession::FailCqs(const std::vector<datapath::Cq*>& cqs) {
  absl::flat_hash_set<const datapath::Cq*> failed;
  for (datapath::Cq* cq : cqs) {
    if (cq != nullptr && cq->Fail()) failed.insert(cq);
  }
  std::vector<datapath::Qp*> users;
  ForEachQp([&](datapath::Qp& qp) {
    if (failed.contains(qp.spec().send_cq) || failed.contains(qp.spec().receive_cq)) {
      users.push_back(&qp);
    }
  });
  FailQps(users);
  return failed.size();
}

// The two commands that are left out each follow another of the same call.
int VerbsSession::ErrorOfCommand(uint32_t code, const char* name) {
  if (std::exchange(repeats_command_, false) || faults_.empty()) return 0;
  if (code == abi::EnableTimestamps::kCode || code == abi::MakeXrcSrq::kCode) return 0;
  return fault_table_.ErrorOfCall(client_, &device_, std::string(absl::StripSuffix(name, "_ex")));
}

void VerbsSession::AskAboutCall(Exchange& exchange) {
  const uint64_t call = exchange.request.argument;
  if (call >= abi::kFastCallNames.size()) Refuse(EINVAL, "there is no such call");
  exchange.reply.error = fault_table_.ErrorOfCall(client_, &device_, abi::kFastCallNames[call]);
}

}  // namespace verbsd::daemon
