#include "daemon/diagnosis/counter_review.h"

namespace verbsd::daemon {
namespace {

struct Symptom {
  PortCounter counter;
  Cause cause;
  const char* finding = "";
  std::optional<const char*> remedy;
};

constexpr auto kSymptoms = std::to_array<Symptom>({
    {PortCounter::kDropRxRingFull, Cause::kOverrun},
    {PortCounter::kDropQueueFull, Cause::kOverrun},
    {PortCounter::kDropNoBuffer, Cause::kOverrun},
    {PortCounter::kDropTxFailed, Cause::kUnsent},
    {PortCounter::kDropNoNeighbour, Cause::kUnreachable, "their next hop did not answer",
     "ping the peer, and see `ip neigh`"},
    {PortCounter::kDropTcpChecksum, Cause::kCorruption},
    {PortCounter::kDropTcpBacklog, Cause::kNotAccepted, "a listener's backlog was full"},
    {PortCounter::kDropBadPortMapping, Cause::kStrayPackets, "the port mapper cannot read them",
     "see who sends to UDP port 3935"},
});

}  // namespace

// A burst can overflow any buffer, so an overrun is a warning only if it loses much of the traffic.
void ReviewCounters(const datapath::Counters& before, const datapath::Counters& after,
                    datapath::IncidentDesk& desk) {
  constexpr uint64_t kWorryingPercent = 5;
  const auto rise = [&](PortCounter counter) { return after.port[counter] - before.port[counter]; };
  for (const auto& [counter, cause, finding, remedy] : kSymptoms) {
    const uint64_t dropped = rise(counter);
    if (dropped == 0) continue;
    const bool is_slight = cause == Cause::kOverrun &&
                           100 * dropped <= kWorryingPercent * rise(PortCounter::kRcvdPkts);
    desk.File({.kind = datapath::Incident::Kind::kDrops,
               .cause = cause,
               .severity = is_slight ? Severity::kInfo : Severity::kWarning,
               .subject = datapath::DropSubject(dropped),
               .event = std::string(NameOf(counter)),
               .finding = finding,
               .remedy = remedy});
  }
}

}  // namespace verbsd::daemon
