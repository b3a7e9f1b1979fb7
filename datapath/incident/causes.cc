#include "datapath/incident/causes.h"

#include <array>
#include <cerrno>

#include <absl/strings/str_replace.h>

namespace verbsd::datapath {
namespace {

constexpr auto kCauseTexts = std::to_array<std::pair<Cause, CauseText>>({
    {Cause::kUnanswered,
     {"unanswered", "the peer does not answer", "run `verbsctl doctor --peer ADDRESS`"}},
    {Cause::kPathMtu,
     {"path-mtu", "long packets vanish while short ones pass, so the path's MTU is smaller",
      "raise the MTU of each hop, or lower both hosts': `verbsctl doctor --peer ADDRESS` "
      "measures it"}},
    {Cause::kLocalMtu,
     {"path-mtu", "the QP's packets no longer fit the MTU of this host's interface",
      "raise that MTU again, or reconnect"}},
    {Cause::kPathMtuOrPeerQp,
     {"unanswered",
      "the peer's RoCE port answers short packets, but its QP has never answered these "
      "long ones",
      "run `verbsctl doctor --peer ADDRESS`, and check that the peer's QP is connected"}},
    {Cause::kNoDaemon,
     {"no-daemon", "the peer's host refuses UDP port 4791, so no daemon serves RoCE there",
      "start verbsd or rxe on the interface that has ADDRESS; if one runs, look for a "
      "rule that rejects the port"}},
    {Cause::kOneWay,
     {"one-way", "we hear the peer, and it does not hear us",
      "a firewall blocks one direction: let UDP port 4791 through from here to ADDRESS"}},
    {Cause::kRocePortFiltered,
     {"firewall", "the peer's host is up, but nothing comes back from UDP port 4791",
      "let that port through the firewalls in both directions, unless the peer's daemon "
      "is merely suspended"}},
    {Cause::kTcpPortFiltered,
     {"firewall", "the peer's host is up, but nothing comes back from this TCP port",
      "let that port through the firewalls in both directions"}},
    {Cause::kProhibited,
     {"firewall", "a firewall rejects the packets as prohibited",
      "open UDP port 4791 for RoCE, or the listener's TCP port for iWARP, on ADDRESS and "
      "on the way to it"}},
    {Cause::kLocalFirewall,
     {"firewall", "this host's own firewall keeps packets to UDP port 4791 from leaving",
      "see the output chains in `sudo nft list ruleset`"}},
    {Cause::kHostSilent,
     {"host-down", "the peer does not answer, and nor does its host on any port tried",
      "check that ADDRESS is up and connected, and that no firewall drops all its traffic"}},
    {Cause::kUnreachable,
     {"host-down", "the peer's host cannot be reached",
      "check that ADDRESS is up, and see `ip route get ADDRESS` and `ip neigh`"}},
    {Cause::kPortDown,
     {"port-down", "this host's port is down", "see `ip link`, and check the cable"}},
    {Cause::kLoss,
     {"loss", "the path loses many packets",
      "look for congestion or a bad link: `verbsctl doctor --peer ADDRESS` tries the path"}},
    {Cause::kCorruption,
     {"corruption", "the data was changed on the way", "look for NAT or a bad link"}},
    {Cause::kOverrun,
     {"overrun", "they came faster than a worker took them",
      "see `verbsctl top`, and give the daemon more workers or a faster link"}},
    {Cause::kUnsent,
     {"unsent", "this host would not send them",
      "check that the interface is up and has not had its MTU lowered, that there is a "
      "route, and that no firewall rule stops them"}},
    {Cause::kInjected,
     {"injected", "an injected fault keeps the packets from passing", "see `verbsctl fault list`"}},
    {Cause::kPeerQp,
     {"peer-qp", "the peer's host answers, but its QP does not",
      "the peer's program has exited, or its QP is not ready or has another number: see "
      "the log on ADDRESS"}},
    {Cause::kDeafQp,
     {"one-way", "we hear the peer's QP, and it does not hear ours, though its host does",
      "check dest_qp_num, and see the log on ADDRESS"}},
    {Cause::kWrongPsn,
     {"wrong-psn", "the peer expects another first PSN",
      "give sq_psn the value of the peer's rq_psn"}},
    {Cause::kPeerHasNoReceives,
     {"no-receives", "the peer has no receive buffer posted, and answers with RNR NAKs",
      "have the program on ADDRESS post its receives sooner"}},
    {Cause::kPeerNotReading,
     {"no-receives", "the peer's TCP is alive, but its QP takes nothing from the stream",
      "have the program on ADDRESS post its receives sooner, and see that host's log"}},
    {Cause::kPeerClosed,
     {"peer-closed", "the peer gave up",
      "see whether its program has exited, and the log on ADDRESS"}},
    {Cause::kNoListener,
     {"no-listener", "nothing listens on that port",
      "start the server first, and check its address, port and transport with `verbsctl "
      "res cm_id` on its host"}},
    {Cause::kNotAccepted,
     {"not-accepted", "the peer is reached, but its program has not answered",
      "check that it reads its CM events and accepts, and that its backlog has room"}},
    {Cause::kRejected, {"rejected", "the peer's program rejected it", ""}},
    {Cause::kIncompatible,
     {"incompatible", "the two ends do not agree",
      "check that both use the same transport, QP type and settings"}},
    {Cause::kStrayPackets,
     {"stray-packets", "they are for nothing here", "check what ADDRESS sends, and to which QP"}},
    {Cause::kNoReceives,
     {"no-receives", "the program has no receive buffer posted",
      "post receives before the peer sends, and enough of them"}},
    {Cause::kAccess,
     {"access", "access was denied",
      "check the rkey, the range and the access flags of the MR and the QP"}},
    {Cause::kInvalidRequest,
     {"invalid-request", "the request is invalid",
      "if this end sent the request, the peer's log has the exact reason"}},
    {Cause::kCqOverflow, {"cq-overflow", "a CQ overflowed", "poll it sooner, or make it larger"}},
    {Cause::kStalledMemory,
     {"stalled-memory", "an access to the program's memory does not return",
      "look for a hung file system, or for userfaultfd, behind its registered memory"}},
    {Cause::kMisuse, {"misuse", "the program misuses the verbs", ""}},
    {Cause::kLimit,
     {"limit", "a limit of the program's user is reached",
      "see `verbsctl status`, and raise it in [limits.per_user]"}},
});
static_assert(
    [] {
      for (size_t i = 0; i < kCauseTexts.size(); ++i) {
        if (kCauseTexts[i].first != static_cast<Cause>(i)) return false;
      }
      return kCauseTexts.back().first == Cause::kLimit;
    }(),
    "each cause needs its text, in the order of the enum");

}  // namespace

std::string CauseText::RemedyFor(const wire::IpAddress& peer) const {
  return absl::StrReplaceAll(remedy,
                             {{"ADDRESS", peer.is_unspecified() ? "PEER" : peer.ToString()}});
}

CauseText TextOf(Cause cause) { return kCauseTexts.at(static_cast<size_t>(cause)).second; }

Cause CauseOf(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
      return Cause::kIncompatible;
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return Cause::kPeerHasNoReceives;
    case IBV_WC_LOC_ACCESS_ERR:
    case IBV_WC_REM_ACCESS_ERR:
      return Cause::kAccess;
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_OP_ERR:
    case IBV_WC_BAD_RESP_ERR:
      return Cause::kInvalidRequest;
    case IBV_WC_WR_FLUSH_ERR:
      return Cause::kPeerClosed;
    default:
      return Cause::kMisuse;
  }
}

Cause CauseOfRefusal(int error) {
  if (error == ENETDOWN) return Cause::kPortDown;
  return error == ETIMEDOUT || error == ENETUNREACH ? Cause::kUnreachable : Cause::kMisuse;
}

}  // namespace verbsd::datapath
