#include <algorithm>

#include "daemon/diagnosis/path_facts.h"

namespace verbsd::daemon {
namespace {

// IPv6 requires this of every link, and IPv4's links are hardly ever smaller.
constexpr uint32_t kSafeSize = 1280;

// The peer's host has not answered the probe on the transport's own port.
Cause DiagnoseSilence(const Evidence& evidence, const PathFacts& facts) {
  const PortReply reply = facts.tried_roce ? facts.roce : facts.tcp;
  if (reply == PortReply::kBlockedHere) return Cause::kLocalFirewall;
  if (evidence.hears_peer) return Cause::kOneWay;
  if (reply == PortReply::kRefused) return Cause::kNoDaemon;
  // A firewall may let in the connection's TCP port alone, so the probe's silence proves little.
  if (!facts.tried_roce && reply != PortReply::kUnreachable) {
    if (evidence.by_elimination == Cause::kNotAccepted) return Cause::kNotAccepted;
    if (evidence.by_elimination == Cause::kPeerNotReading) return Cause::kUnanswered;
  }
  if (reply == PortReply::kProhibited) return Cause::kProhibited;
  if (facts.tcp_is_answered()) return Cause::kRocePortFiltered;
  if (facts.tcp == PortReply::kUntried) return Cause::kUnanswered;
  const bool is_unreachable =
      reply == PortReply::kUnreachable || facts.tcp == PortReply::kUnreachable;
  return is_unreachable ? Cause::kUnreachable : Cause::kHostSilent;
}

}  // namespace

Cause Diagnose(const Evidence& evidence, const PathFacts& facts) {
  if (evidence.evident) return *evidence.evident;
  if (!facts.is_reached()) return DiagnoseSilence(evidence, facts);

  const uint32_t size = evidence.waiting_size;
  const auto& [longest_passed, shortest_lost] = facts.sizes;
  if (facts.loses_many()) return Cause::kLoss;
  if (shortest_lost != 0 && size >= shortest_lost) return Cause::kPathMtu;
  // A host that sends no ICMP errors cannot be measured, which leaves what the QP itself has seen.
  if (size > std::max({longest_passed, evidence.longest_passed, kSafeSize})) {
    const bool short_ones_pass =
        evidence.is_answered || evidence.longest_passed != 0 || shortest_lost != 0;
    return short_ones_pass ? Cause::kPathMtu : Cause::kPathMtuOrPeerQp;
  }
  if (evidence.by_elimination != Cause::kPeerQp) return evidence.by_elimination;
  if (evidence.is_answered) return Cause::kLoss;
  return evidence.hears_peer ? Cause::kDeafQp : Cause::kPeerQp;
}

}  // namespace verbsd::daemon
