#include "daemon/uverbs/session.h"
#include "protocol/verbs/names.h"
#include "protocol/verbs/qp_attributes.h"

// A context's objects, for `verbsctl res`. Keys are left out: listings get pasted into bug reports.
namespace verbsd::daemon {
namespace {

std::string AccessNames(uint32_t access) {
  static constexpr std::array kNames{"local-write", "remote-write", "remote-read", "atomic",
                                     "mw-bind",     "zero-based",   "on-demand"};
  std::string names;
  for (size_t bit = 0; bit < kNames.size(); ++bit) {
    if (access & (1U << bit)) absl::StrAppend(&names, names.empty() ? "" : ",", kNames[bit]);
  }
  return names;
}

Row Describe(const datapath::Qp& qp) {
  const ibv_qp_attr attributes = qp.state_machine().Query();
  return {{"lqpn", ToInteger(qp.spec().number)},
          {"type", verbs::TypeName(qp.spec().type)},
          {"state", verbs::StateName(attributes.qp_state)},
          {"peer", qp.peer()},
          {"rqpn", attributes.dest_qp_num},
          {"sq_psn", attributes.sq_psn},
          {"rq_psn", attributes.rq_psn},
          {"pdn", qp.spec().pd}};
}

}  // namespace

void VerbsSession::List(Listing& listing) const {
  qps_.ForEach([&](const Qp& qp) {
    const Pause pause(worker_);
    listing.qps.push_back(peer_.Owning(device_.name(), Describe(qp.pair.Get(pause))));
  });
  cqs_.ForEachHandle([&](uint32_t handle, const auto& owned) {
    const Pause pause(worker_);
    const datapath::Cq& cq = owned->Get(pause);
    listing.cqs.push_back(
        peer_.Owning(device_.name(), {{"cqn", handle},
                                      {"cqe", cq.layout().slots - 1},
                                      {"users", static_cast<uint64_t>(owned.use_count() - 1)},
                                      {"worker", worker_.index()},
                                      {"poll_ctx", config::NameOf(poll_context_)},
                                      {"events", cq.has_channel()},
                                      {"adaptive_moderation", cq.is_adaptive()}}));
  });
  mrs_.ForEachHandle([&](uint32_t handle, const auto& mr) {
    listing.mrs.push_back(peer_.Owning(
        device_.name(), {{"mrn", handle},
                         {"mrlen", mr->length},
                         {"access", AccessNames(mr->access)},
                         {"shared_pages", !mr->shared_pages.mapping.bytes().empty()}}));
  });
}

}  // namespace verbsd::daemon
