#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "protocol/failure.h"
#include "protocol/wire/terminate_errors.h"

// Where mlx5 or rxe has a counter with the same meaning, it has the same name here.
// clang-format off
#define VERBSD_PORT_COUNTERS(X) \
  X(kSentPkts, "sent_pkts", "Packets or FPDUs sent, local ones included") \
  X(kSentBytes, "sent_bytes", "Bytes sent, from the IP header to the ICRC, or of FPDUs") \
  X(kRcvdPkts, "rcvd_pkts", "Well-formed packets or FPDUs received, local ones included") \
  X(kRcvdBytes, "rcvd_bytes", "Bytes received, from the IP header to the ICRC, or of FPDUs") \
  X(kRdmaSends, "rdma_sends", "SEND requests completed") \
  X(kRdmaRecvs, "rdma_recvs", "Receives completed") \
  X(kRxWriteRequests, "rx_write_requests", "WRITE requests served") \
  X(kRxReadRequests, "rx_read_requests", "READ requests served") \
  X(kRxAtomicRequests, "rx_atomic_requests", "Atomic requests served") \
  X(kOutOfBuffer, "out_of_buffer", "Messages that found no receive posted") \
  X(kReqRemoteInvalidRequest, "req_remote_invalid_request", "Requests that the peer called invalid") \
  X(kReqRemoteAccessErrors, "req_remote_access_errors", "Requests that the peer denied access") \
  X(kReqCqeError, "req_cqe_error", "Send completions with an error, flushes included") \
  X(kReqCqeFlushError, "req_cqe_flush_error", "Send requests flushed") \
  X(kRespInvalidRequest, "resp_invalid_request", "Requests refused as invalid") \
  X(kRespRemoteAccessErrors, "resp_remote_access_errors", "Requests denied access") \
  X(kRespLocalLengthError, "resp_local_length_error", "Messages longer than their receive") \
  X(kRespCqeError, "resp_cqe_error", "Receive completions with an error, flushes included") \
  X(kRespCqeFlushError, "resp_cqe_flush_error", "Receives flushed") \
  X(kLinkDowned, "link_downed", "Times the port went down") \
  X(kDropTruncated, "drop_truncated", "Dropped: shorter than its headers say") \
  X(kDropBadIpHeader, "drop_bad_ip_header", "Dropped: IP version, options, fragment or checksum") \
  X(kDropForeignAddress, "drop_foreign_address", "Dropped: for an address that the port lacks") \
  X(kDropRxRingFull, "drop_rx_ring_full", "Dropped: the link's receive ring was full") \
  X(kDropTxFailed, "drop_tx_failed", "Dropped: the link would not take it") \
  X(kDropNoBuffer, "drop_no_buffer", "Dropped: no packet buffer was free") \
  X(kDropNoNeighbour, "drop_no_neighbour", "Dropped: no route, or the next hop did not answer") \
  X(kDropQueueFull, "drop_queue_full", "Dropped: a queue between threads was full")

#define VERBSD_ROCE_COUNTERS(X) \
  X(kLocalPkts, "local_pkts", "Packets sent that never left the daemon") \
  X(kGsoPkts, "gso_pkts", "Packets sent as segments of a UDP GSO burst") \
  X(kRetransmittedPkts, "retransmitted_pkts", "Request packets sent again") \
  X(kDuplicateRequest, "duplicate_request", "Request packets that had arrived before") \
  X(kOutOfSequence, "out_of_sequence", "Request packets that arrived after a gap") \
  X(kPacketSeqErr, "packet_seq_err", "Sequence NAKs received") \
  X(kImpliedNakSeqErr, "implied_nak_seq_err", "Gaps found in READ and atomic responses") \
  X(kLocalAckTimeoutErr, "local_ack_timeout_err", "Times the ACK timer ran out") \
  X(kRnrNakRetryErr, "rnr_nak_retry_err", "RNR NAKs received") \
  X(kReqTransportRetriesExceeded, "req_transport_retries_exceeded", "Requests that ran out of retries") \
  X(kReqRnrRetriesExceeded, "req_rnr_retries_exceeded", "Requests that ran out of RNR retries") \
  X(kRoceAdpRetrans, "roce_adp_retrans", "Probes sent because the measured round trip had passed") \
  X(kNpEcnMarkedRocePackets, "np_ecn_marked_roce_packets", "Data packets that arrived marked for congestion") \
  X(kNpCnpSent, "np_cnp_sent", "Congestion notifications sent") \
  X(kRpCnpHandled, "rp_cnp_handled", "Congestion notifications that slowed a QP") \
  X(kRpCnpIgnored, "rp_cnp_ignored", "Congestion notifications received and ignored") \
  X(kBulkOffers, "bulk_offers", "Offers of a bulk leg sent") \
  X(kBulkLegs, "bulk_legs", "Bulk legs opened") \
  X(kBulkSentPkts, "bulk_sent_pkts", "Packets sent on a bulk leg for the first time") \
  X(kBulkRetransmittedPkts, "bulk_retransmitted_pkts", "Packets that a bulk leg sent again") \
  X(kBulkPlacedPkts, "bulk_placed_pkts", "Packets that arrived after a gap and were placed at once") \
  X(kBulkHeldPkts, "bulk_held_pkts", "Packets that arrived after a gap and were held until it closed") \
  X(kBulkDuplicatePkts, "bulk_duplicate_pkts", "Packets that had arrived on a bulk leg before") \
  X(kBulkProbes, "bulk_probes", "Times a bulk leg asked a silent peer for its status") \
  X(kBulkResyncs, "bulk_resyncs", "Times a bulk leg skipped packets to agree with its peer") \
  X(kDropBulkRefused, "drop_bulk_refused", "Dropped: for a bulk leg that is turned off, or of another version or QP") \
  X(kDropBulkNoRoom, "drop_bulk_no_room", "Dropped: too far ahead on a bulk leg, or no buffer was free to hold it") \
  X(kDropNotRoce, "drop_not_roce", "Dropped: not UDP to port 4791") \
  X(kDropBadIcrc, "drop_bad_icrc", "Dropped: wrong ICRC") \
  X(kDropUncutProbe, "drop_uncut_probe", "Dropped: a peer's test of UDP GSO, which this link cannot take") \
  X(kDropBadVersion, "drop_bad_version", "Dropped: unknown transport header version") \
  X(kDropBadOpcode, "drop_bad_opcode", "Dropped: unknown opcode or AETH syndrome") \
  X(kDropBadLength, "drop_bad_length", "Dropped: a length that the opcode does not allow") \
  X(kDropBadPkey, "drop_bad_pkey", "Dropped: not the default partition") \
  X(kDropBadQkey, "drop_bad_qkey", "Dropped: wrong Q_Key") \
  X(kDropUnknownQp, "drop_unknown_qp", "Dropped: no such QP on this port") \
  X(kDropQpState, "drop_qp_state", "Dropped: the QP is not ready to receive") \
  X(kDropWrongService, "drop_wrong_service", "Dropped: an opcode for another type of QP") \
  X(kDropWrongPeer, "drop_wrong_peer", "Dropped: not from the QP's peer") \
  X(kDropUcBrokenMessage, "drop_uc_broken_message", "Dropped: the rest of a UC message that was given up") \
  X(kDropStaleResponse, "drop_stale_response", "Dropped: a response or CM message for nothing outstanding") \
  X(kDropBadMad, "drop_bad_mad", "Dropped: not a connection manager message that we know")

#define VERBSD_IWARP_COUNTERS(X) \
  X(kMpaStartupErrors, "mpa_startup_errors", "Connections whose MPA request or reply was bad or never came") \
  X(kMpaFallbacks, "mpa_fallbacks", "Connections tried again with MPA revision 1") \
  X(kConnectionsLost, "connections_lost", "Connections that were reset, cut short or timed out") \
  X(kTcpActiveOpens, "tcp_active_opens", "Own TCP: connections begun") \
  X(kTcpPassiveOpens, "tcp_passive_opens", "Own TCP: connections that a peer began") \
  X(kTcpInSegs, "tcp_in_segs", "Own TCP: well-formed segments received") \
  X(kTcpOutSegs, "tcp_out_segs", "Own TCP: segments sent") \
  X(kTcpRetransSegs, "tcp_retrans_segs", "Own TCP: segments sent again") \
  X(kTcpOutOfOrder, "tcp_out_of_order", "Own TCP: segments that arrived after a gap") \
  X(kTcpFastRecoveries, "tcp_fast_recoveries", "Own TCP: losses found without a timeout") \
  X(kTcpLossProbes, "tcp_loss_probes", "Own TCP: tail loss probes sent") \
  X(kTcpTimeouts, "tcp_timeouts", "Own TCP: times the retransmission timer ran out") \
  X(kTcpWindowProbes, "tcp_window_probes", "Own TCP: zero-window probes sent") \
  X(kTcpKeepAlives, "tcp_keep_alives", "Own TCP: keep-alive probes sent") \
  X(kTcpChallengeAcks, "tcp_challenge_acks", "Own TCP: doubtful RSTs and SYNs, which get an ACK") \
  X(kTcpOutRsts, "tcp_out_rsts", "Own TCP: resets sent") \
  X(kTcpInRsts, "tcp_in_rsts", "Own TCP: connections that the peer refused or reset") \
  X(kTcpGaveUp, "tcp_gave_up", "Own TCP: connections that timed out") \
  X(kDropTcpChecksum, "drop_tcp_checksum", "Dropped: wrong TCP checksum") \
  X(kDropTcpHeader, "drop_tcp_header", "Dropped: TCP options, flags or ports that make no sense") \
  X(kDropTcpSequence, "drop_tcp_sequence", "Dropped: outside the TCP receive window") \
  X(kDropTcpAck, "drop_tcp_ack", "Dropped: a missing or impossible TCP acknowledgment") \
  X(kDropTcpTimestamp, "drop_tcp_timestamp", "Dropped: a missing or old TCP timestamp") \
  X(kDropTcpReassembly, "drop_tcp_reassembly", "Dropped: too many gaps in a TCP stream") \
  X(kDropTcpNoConnection, "drop_tcp_no_connection", "Dropped: no such TCP connection or listener") \
  X(kDropTcpBacklog, "drop_tcp_backlog", "Dropped: a SYN for a listener whose backlog was full")

#define VERBSD_DEVICE_COUNTERS(X) \
  X(kRefusedCommands, "refused_commands", "Commands answered with an error") \
  X(kCmConnects, "cm_connects", "Connection requests sent") \
  X(kCmRequests, "cm_requests", "Connection requests given to a listener") \
  X(kCmEstablished, "cm_established", "Connections established, in either role") \
  X(kCmRejected, "cm_rejected", "Connections that the peer rejected") \
  X(kCmFailed, "cm_failed", "Connections that timed out or broke while being set up") \
  X(kCmDisconnected, "cm_disconnected", "Connections that ended while their id was open") \
  X(kBadWorkRequests, "bad_work_requests", "Malformed work requests") \
  X(kCorruptRings, "corrupt_rings", "Rings found with an impossible index") \
  X(kCqOverruns, "cq_overruns", "Completion queues that overflowed") \
  X(kCompletionEvents, "completion_events", "Completion events delivered") \
  X(kLostEvents, "lost_events", "Events for a channel that the program had closed") \
  X(kMemoryCalls, "memory_calls", "System calls made to reach application memory") \
  X(kMemoryFaults, "memory_faults", "Accesses to application memory that failed") \
  X(kSharedPageBytes, "shared_page_bytes", "Bytes moved through shared pages")
// clang-format on

namespace verbsd {

struct CounterInfo {
  std::string_view name;
  std::string_view help;
  // Whether a device of that transport shows it.
  bool on_roce = true;
  bool on_iwarp = true;
};

// clang-format off
#define VERBSD_ID(id, name, help) id,
#define VERBSD_SENT(id, number, name, words) kSent##id,
#define VERBSD_RCVD(id, number, name, words) kRcvd##id,
enum class PortCounter : uint8_t {
  VERBSD_PORT_COUNTERS(VERBSD_ID) VERBSD_ROCE_COUNTERS(VERBSD_ID) VERBSD_IWARP_COUNTERS(VERBSD_ID)
  VERBSD_TERMINATES_THAT_WE_SEND(VERBSD_SENT)
  VERBSD_TERMINATES_THAT_WE_SEND(VERBSD_RCVD) VERBSD_TERMINATES_OF_OTHERS(VERBSD_RCVD)
};
enum class DeviceCounter : uint8_t { VERBSD_DEVICE_COUNTERS(VERBSD_ID) };
#undef VERBSD_ID
#undef VERBSD_SENT
#undef VERBSD_RCVD

#define VERBSD_BOTH(id, name, help) CounterInfo{name, help},
#define VERBSD_ROCE(id, name, help) CounterInfo{name, help, true, false},
#define VERBSD_IWARP(id, name, help) CounterInfo{name, help, false, true},
#define VERBSD_SENT(id, number, name, words) \
  VERBSD_IWARP(id, "terminate_sent_" name, "TERMINATEs sent for " words)
#define VERBSD_RCVD(id, number, name, words) \
  VERBSD_IWARP(id, "terminate_rcvd_" name, "TERMINATEs received for " words)
inline constexpr auto kPortCounterInfo = std::to_array({
  VERBSD_PORT_COUNTERS(VERBSD_BOTH) VERBSD_ROCE_COUNTERS(VERBSD_ROCE) VERBSD_IWARP_COUNTERS(VERBSD_IWARP)
  VERBSD_TERMINATES_THAT_WE_SEND(VERBSD_SENT)
  VERBSD_TERMINATES_THAT_WE_SEND(VERBSD_RCVD) VERBSD_TERMINATES_OF_OTHERS(VERBSD_RCVD)
});
inline constexpr auto kDeviceCounterInfo = std::to_array({VERBSD_DEVICE_COUNTERS(VERBSD_BOTH)});
#undef VERBSD_BOTH
#undef VERBSD_ROCE
#undef VERBSD_IWARP
#undef VERBSD_SENT
#undef VERBSD_RCVD
// clang-format on

// One thread writes a set, and any thread may read it. With a single writer, a relaxed load and
// store need no locked instruction. A reader sees each value whole, but not all at one instant.
template <typename Id, const auto& Info>
class CounterSet {
 public:
  CounterSet() = default;
  CounterSet(const CounterSet& other) { *this = other; }
  CounterSet& operator=(const CounterSet& other) {
    for (size_t i = 0; i < Info.size(); ++i) Store(i, other.Load(i));
    return *this;
  }

  void Add(Id id, uint64_t amount = 1) { Store(static_cast<size_t>(id), (*this)[id] + amount); }
  uint64_t operator[](Id id) const { return Load(static_cast<size_t>(id)); }

  CounterSet& operator+=(const CounterSet& other) {
    for (size_t i = 0; i < Info.size(); ++i) Store(i, Load(i) + other.Load(i));
    return *this;
  }

  void ForEach(auto visit) const {
    for (size_t i = 0; i < Info.size(); ++i) visit(Info[i], Load(i));
  }

 private:
  uint64_t Load(size_t i) const { return values_[i].load(std::memory_order_relaxed); }
  void Store(size_t i, uint64_t value) { values_[i].store(value, std::memory_order_relaxed); }

  std::array<std::atomic<uint64_t>, Info.size()> values_{};
};

using PortCounters = CounterSet<PortCounter, kPortCounterInfo>;
using DeviceCounters = CounterSet<DeviceCounter, kDeviceCounterInfo>;

// Why a packet was dropped, which is also where to count it. Empty if it was not.
using Drop = Failure<PortCounter>;

}  // namespace verbsd
