#include "daemon/diagnosis/investigator.h"

namespace verbsd::daemon {
namespace {

constexpr size_t kMaxCases = 8;
constexpr size_t kMaxInquiriesPerCase = 4096;
// A probe's facts serve the inquiries that come this soon after it.
constexpr Duration kFactsLifetime = std::chrono::seconds(4);

// A datagram that is hardly longer than the probe's own needs no test.
uint32_t SizeToTest(const Evidence& evidence, uint32_t interface_mtu) {
  constexpr uint32_t kSmallestWorthTesting = 512;
  const uint32_t size = std::min(evidence.waiting_size, interface_mtu);
  return size >= kSmallestWorthTesting ? size : 0;
}

}  // namespace

// A daemon that is stopping cannot wait for its probes.
Investigator::~Investigator() {
  for (const Case& open : cases_) {
    for (const datapath::Inquiry& inquiry : open.inquiries) desk_.FileUnprobed(inquiry);
  }
}

void Investigator::Investigate(const datapath::Inquiry& inquiry, bool is_local) {
  if (const auto cause = FindLocalCause(inquiry.evidence, is_local)) {
    return Conclude(inquiry, *cause);
  }
  Case* found = CaseFor(inquiry);
  if (found == nullptr || found->inquiries.size() == kMaxInquiriesPerCase) {
    return desk_.FileUnprobed(inquiry);
  }
  if (found->probe->is_done()) {
    return Conclude(inquiry, Diagnose(inquiry.evidence, found->probe->facts()));
  }
  found->inquiries.push_back(inquiry);
}

std::optional<Cause> Investigator::FindLocalCause(const Evidence& evidence, bool is_local) const {
  if (is_local) return evidence.by_elimination;
  if (!interface_.netdev_is_up() || (roce_ != nullptr && !interface_.state().up)) {
    return Cause::kPortDown;
  }
  if (roce_ != nullptr && evidence.waiting_size > interface_.state().mtu) return Cause::kLocalMtu;
  return std::nullopt;
}

// What a probe found before the wait began says nothing of it. Returns null if too many are
// running.
Investigator::Case* Investigator::CaseFor(const datapath::Inquiry& inquiry) {
  const wire::IpAddress& peer = inquiry.incident.peer;
  std::erase_if(cases_, [&](const Case& each) {
    if (!each.probe->is_done()) return false;
    if (each.peer != peer) return cases_.size() == kMaxCases;
    return !Covers(*each.probe, inquiry.evidence) ||
           each.probe->started() < inquiry.evidence.since || Now() - each.finished > kFactsLifetime;
  });
  if (const auto known = std::ranges::find(cases_, peer, &Case::peer); known != cases_.end()) {
    return &*known;
  }
  if (cases_.size() == kMaxCases || peer.is_unspecified() || peer.is_multicast()) return nullptr;

  const auto scope = static_cast<uint32_t>(interface_.index());
  Case& fresh = cases_.emplace_back(Case{peer});
  fresh.probe = std::make_unique<PeerProbe>(
      interface_.host().loop,
      PeerProbe::Spec{.source = {inquiry.source, 0, scope},
                      .peer = {peer, wire::kRocePort, scope},
                      .interface = roce_ != nullptr ? interface_.index() : 0,
                      .size = SizeToTest(inquiry.evidence, interface_.state().mtu)},
      roce_, [this, &fresh] { Close(fresh); });
  return &fresh;
}

bool Investigator::Covers(const PeerProbe& probe, const Evidence& evidence) const {
  return !probe.facts().is_reached() ||
         probe.size() >= SizeToTest(evidence, interface_.state().mtu);
}

// Those that wait for a longer packet than was tested share a new probe, which replaces this case.
void Investigator::Close(Case& finished) {
  finished.finished = Now();
  std::vector<datapath::Inquiry> uncovered;
  for (datapath::Inquiry& inquiry : std::exchange(finished.inquiries, {})) {
    if (Covers(*finished.probe, inquiry.evidence)) {
      Conclude(inquiry, Diagnose(inquiry.evidence, finished.probe->facts()));
    } else {
      uncovered.push_back(std::move(inquiry));
    }
  }
  std::ranges::sort(uncovered, std::greater(),
                    [](const datapath::Inquiry& each) { return each.evidence.waiting_size; });
  for (const datapath::Inquiry& inquiry : uncovered) Investigate(inquiry, /*is_local=*/false);
}

void Investigator::Conclude(const datapath::Inquiry& inquiry, Cause cause) {
  if (inquiry.qp) {
    const datapath::Pause pause(interface_.host().workers.OfQp(*inquiry.qp));
    if (datapath::Qp* qp = pause->scheduler.FindQp(*inquiry.qp)) qp->watch().OnCauseFound(cause);
  }
  desk_.Conclude(inquiry, cause);
}

}  // namespace verbsd::daemon
