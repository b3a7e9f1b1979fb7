#include "datapath/roce/roce_port.h"
#include "datapath/roce/roce_qp.h"

// The shortcut carries out RDMA WRITEs between two QPs of one worker with one copy and no packet,
// where both buffers are in shared pages. It stops at the first request that is anything else, or
// could fail, and leaves that to the state machines. Neither end's PSN moves.
namespace verbsd::datapath {
namespace {

// A longer WRITE would keep other QPs waiting.
constexpr uint32_t kLongestShortcut = 1 << 20;

// Returns the destination QP, if it is on this worker and would accept a WRITE now, or else null.
RoceQp* ReadyPeerOf(RoceQp& qp) {
  const roce::QueuePair& from = qp.roce();
  RoceQp* peer = qp.port().FindQp(wire::QpNumber{from.attributes().dest_qp_num});
  if (peer == nullptr || peer->spec().type != IBV_QPT_RC ||
      !qp.port().Owns(from.path().destination) || from.state() != IBV_QPS_RTS ||
      from.has_sends_in_progress() || qp.context().capture().is_on()) {
    return nullptr;
  }
  const roce::QueuePair& to = peer->roce();
  const bool ready = (to.state() == IBV_QPS_RTR || to.state() == IBV_QPS_RTS) &&
                     to.attributes().dest_qp_num == ToInteger(from.number()) &&
                     to.path().destination == from.path().source &&
                     to.path().source == from.path().destination && to.mtu() == from.mtu() &&
                     (to.attributes().qp_access_flags & IBV_ACCESS_REMOTE_WRITE) != 0 &&
                     to.Query().rq_psn == from.Query().sq_psn;
  return ready ? peer : nullptr;
}

// Returns an empty span unless all the bytes are in shared pages.
MutableBytes SharedBytesAt(const std::optional<verbs::Location>& at, size_t size) {
  if (!at) return {};
  const uint64_t offset = at->address - at->pages.address;
  const MutableBytes pages = at->pages.bytes;
  return offset < pages.size() && size <= pages.size() - offset ? pages.subspan(offset, size)
                                                                : MutableBytes{};
}

Bytes DataOf(const verbs::Domain& domain, const verbs::SendRequest& request) {
  if (request.sges.size() != 1) return request.inline_data;
  const ibv_sge sge = verbs::Snapshot(request.sges.front());
  if (sge.length != request.length) return {};
  return SharedBytesAt(
      domain.keys.Local(domain.pd, verbs::MemoryKey{sge.lkey}, sge.addr, sge.length, 0),
      sge.length);
}

bool TryWrite(const verbs::QueuePair& from, const verbs::QueuePair& to,
              const verbs::SendRequest& request) {
  if (request.operation != verbs::Operation::kWrite || request.status != IBV_WC_SUCCESS ||
      request.length > kLongestShortcut) {
    return false;
  }
  const MutableBytes target = SharedBytesAt(
      to.domain().keys.Remote(to.accessor(), request.remote.rkey, request.remote.address,
                              request.length, IBV_ACCESS_REMOTE_WRITE),
      request.length);
  const Bytes data = target.empty() ? Bytes{} : DataOf(from.domain(), request);
  if (data.empty()) return false;
  CopyFinalWordLast(target.data(), data);
  return true;
}

// Each WRITE is counted as one packet, with no headers.
void CountShortcuts(Counters& counters, uint32_t writes, uint64_t bytes) {
  using enum PortCounter;
  for (const PortCounter counter : {kSentPkts, kLocalPkts, kRcvdPkts, kRxWriteRequests}) {
    counters.port.Add(counter, writes);
  }
  for (const PortCounter counter : {kSentBytes, kRcvdBytes}) counters.port.Add(counter, bytes);
  counters.device.Add(DeviceCounter::kSharedPageBytes, 2 * bytes);
}

}  // namespace

// If the budget or the ring runs out, this suspends the ring for the rest of the turn.
uint32_t RoceQp::TakeShortcut(SendRing& ring, uint32_t budget) {
  if (spec().type != IBV_QPT_RC) return 0;
  const RoceQp* peer = ReadyPeerOf(*this);
  if (peer == nullptr) return 0;

  uint32_t used = 0;
  uint32_t writes = 0;
  uint64_t bytes = 0;
  for (verbs::SendRequest request;; ++writes) {
    if (used >= budget || !ring.Peek(request)) {
      // If the next WR were sent as packets, all those behind it would have to be too.
      ring.set_suspended(true);
      break;
    }
    if (!TryWrite(roce_, peer->roce(), request)) break;
    ring.Pop();
    roce_.OnFetched(request);
    roce_.CompleteSend(request);
    bytes += request.length;
    used += 1 + request.length / uint32_t{wire::kMaxMtu};
  }
  if (writes == 0) return 0;
  peer->roce().NotifyCommEstablished();
  roce_.SendHeldAck();
  CountShortcuts(context().device().counters, writes, bytes);
  return std::min(used, budget);
}

}  // namespace verbsd::datapath
