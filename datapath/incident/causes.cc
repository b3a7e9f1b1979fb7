#include "datapath/incident/causes.h"

#include <cerrno>

#include <absl/strings/str_replace.h>

namespace verbsd::datapath {

std::string CauseText::RemedyFor(const wire::IpAddress& peer) const {
  return absl::StrReplaceAll(remedy,
                             {{"ADDRESS", peer.is_unspecified() ? "PEER" : peer.ToString()}});
}

CauseText TextOf(Cause cause) {
  using enum Cause;
  switch (cause) {
    case kUnanswered:
      break;
    case kPathMtu:
      return {"path-mtu", "long packets vanish while short ones pass, so the path's MTU is smaller",
              "raise the MTU of each hop, or lower both hosts': `verbsctl doctor --peer ADDRESS` "
              "measures it"};
    case kLocalMtu:
      return {"path-mtu", "the QP's packets no longer fit the MTU of this host's interface",
              "raise that MTU again, or reconnect"};
    case kPathMtuOrPeerQp:
      return {"unanswered",
              "the peer's RoCE port answers short packets, but its QP has never answered these "
              "long ones",
              "run `verbsctl doctor --peer ADDRESS`, and check that the peer's QP is connected"};
    case kNoDaemon:
      return {"no-daemon", "the peer's host refuses UDP port 4791, so no daemon serves RoCE there",
              "start verbsd or rxe on the interface that has ADDRESS; if one runs, look for a "
              "rule that rejects the port"};
    case kOneWay:
      return {"one-way", "we hear the peer, and it does not hear us",
              "a firewall blocks one direction: let UDP port 4791 through from here to ADDRESS"};
    case kRocePortFiltered:
      return {"firewall", "the peer's host is up, but nothing comes back from UDP port 4791",
              "let that port through the firewalls in both directions, unless the peer's daemon "
              "is merely suspended"};
    case kTcpPortFiltered:
      return {"firewall", "the peer's host is up, but nothing comes back from this TCP port",
              "let that port through the firewalls in both directions"};
    case kProhibited:
      return {"firewall", "a firewall rejects the packets as prohibited",
              "open UDP port 4791 for RoCE, or the listener's TCP port for iWARP, on ADDRESS and "
              "on the way to it"};
    case kLocalFirewall:
      return {"firewall", "this host's own firewall keeps packets to UDP port 4791 from leaving",
              "see the output chains in `sudo nft list ruleset`"};
    case kHostSilent:
      return {"host-down", "the peer does not answer, and nor does its host on any port tried",
              "check that ADDRESS is up and connected, and that no firewall drops all its traffic"};
    case kUnreachable:
      return {"host-down", "the peer's host cannot be reached",
              "check that ADDRESS is up, and see `ip route get ADDRESS` and `ip neigh`"};
    case kPortDown:
      return {"port-down", "this host's port is down", "see `ip link`, and check the cable"};
    case kLoss:
      return {"loss", "the path loses many packets",
              "look for congestion or a bad link: `verbsctl doctor --peer ADDRESS` tries the path"};
    case kCorruption:
      return {"corruption", "the data was changed on the way", "look for NAT or a bad link"};
    case kOverrun:
      return {"overrun", "they came faster than a worker took them",
              "see `verbsctl top`, and give the daemon more workers or a faster link"};
    case kUnsent:
      return {"unsent", "this host would not send them",
              "check that the interface is up and has not had its MTU lowered, that there is a "
              "route, and that no firewall rule stops them"};
    case kInjected:
      return {"injected", "an injected fault keeps the packets from passing",
              "see `verbsctl fault list`"};
    case kPeerQp:
      return {"peer-qp", "the peer's host answers, but its QP does not",
              "the peer's program has exited, or its QP is not ready or has another number: see "
              "the log on ADDRESS"};
    case kDeafQp:
      return {"one-way", "we hear the peer's QP, and it does not hear ours, though its host does",
              "check dest_qp_num, and see the log on ADDRESS"};
    case kWrongPsn:
      return {"wrong-psn", "the peer expects another first PSN",
              "give sq_psn the value of the peer's rq_psn"};
    case kPeerHasNoReceives:
      return {"no-receives", "the peer has no receive buffer posted, and answers with RNR NAKs",
              "have the program on ADDRESS post its receives sooner"};
    case kPeerNotReading:
      return {"no-receives", "the peer's TCP is alive, but its QP takes nothing from the stream",
              "have the program on ADDRESS post its receives sooner, and see that host's log"};
    case kPeerClosed:
      return {"peer-closed", "the peer gave up",
              "see whether its program has exited, and the log on ADDRESS"};
    case kNoListener:
      return {"no-listener", "nothing listens on that port",
              "start the server first, and check its address, port and transport with `verbsctl "
              "res cm_id` on its host"};
    case kNotAccepted:
      return {"not-accepted", "the peer is reached, but its program has not answered",
              "check that it reads its CM events and accepts, and that its backlog has room"};
    case kRejected:
      return {"rejected", "the peer's program rejected it", ""};
    case kIncompatible:
      return {"incompatible", "the two ends do not agree",
              "check that both use the same transport, QP type and settings"};
    case kStrayPackets:
      return {"stray-packets", "they are for nothing here",
              "check what ADDRESS sends, and to which QP"};
    case kNoReceives:
      return {"no-receives", "the program has no receive buffer posted",
              "post receives before the peer sends, and enough of them"};
    case kAccess:
      return {"access", "access was denied",
              "check the rkey, the range and the access flags of the MR and the QP"};
    case kInvalidRequest:
      return {"invalid-request", "the request is invalid",
              "if this end sent the request, the peer's log has the exact reason"};
    case kCqOverflow:
      return {"cq-overflow", "a CQ overflowed", "poll it sooner, or make it larger"};
    case kStalledMemory:
      return {"stalled-memory", "an access to the program's memory does not return",
              "look for a hung file system, or for userfaultfd, behind its registered memory"};
    case kMisuse:
      return {"misuse", "the program misuses the verbs", ""};
    case kLimit:
      return {"limit", "a limit of the program's user is reached",
              "see `verbsctl status`, and raise it in [limits.per_user]"};
  }
  return {"unanswered", "the peer does not answer", "run `verbsctl doctor --peer ADDRESS`"};
}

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
