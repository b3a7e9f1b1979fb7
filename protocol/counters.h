#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "protocol/failure.h"
#include "protocol/terminate_errors.h"

// Where mlx5 or rxe has a counter with the same meaning, it has the same name here.
// clang-format off
#define VERBSD_PORT_COUNTERS(X) \
  X(kSentPkts, "sent_pkts", "Packets or FPDUs sent, local ones included") \
  X(kSentBytes, "sent_bytes", "Bytes sent, counting from the IP header to the ICRC, or whole FPDUs") \
  X(kRcvdPkts, "rcvd_pkts", "Well-formed packets or FPDUs received, local ones included") \
  X(kRcvdBytes, "rcvd_bytes", "Bytes received, counting from the IP header to the ICRC, or whole FPDUs") \
  X(kRdmaSends, "rdma_sends", "SEND work requests completed") \
  X(kRdmaRecvs, "rdma_recvs", "Receive work requests completed") \
  X(kRxWriteRequests, "rx_write_requests", "WRITE requests served") \
  X(kRxReadRequests, "rx_read_requests", "READ requests served") \
  X(kRxAtomicRequests, "rx_atomic_requests", "Atomic requests served") \
  X(kOutOfBuffer, "out_of_buffer", "Messages that found no receive posted") \
  X(kReqRemoteInvalidRequest, "req_remote_invalid_request", "Work requests that the peer rejected as invalid") \
  X(kReqRemoteAccessErrors, "req_remote_access_errors", "Work requests that failed the peer's access checks") \
  X(kReqCqeError, "req_cqe_error", "Send completions with an error, flushes included") \
  X(kReqCqeFlushError, "req_cqe_flush_error", "Send work requests flushed") \
  X(kRespInvalidRequest, "resp_invalid_request", "Incoming requests rejected as invalid") \
  X(kRespRemoteAccessErrors, "resp_remote_access_errors", "Incoming requests that failed access checks") \
  X(kRespLocalLengthError, "resp_local_length_error", "Messages longer than their receive buffer") \
  X(kRespCqeError, "resp_cqe_error", "Receive completions with an error, flushes included") \
  X(kRespCqeFlushError, "resp_cqe_flush_error", "Receive work requests flushed") \
  X(kLinkDowned, "link_downed", "Times the port went down") \
  X(kDropTruncated, "drop_truncated", "Packets shorter than their headers state") \
  X(kDropBadIpHeader, "drop_bad_ip_header", "IP fragments, and packets with IP options, a bad IP version or checksum, or a source that is not a host") \
  X(kDropForeignAddress, "drop_foreign_address", "Packets for an address that the port lacks") \
  X(kDropRxRingFull, "drop_rx_ring_full", "Packets that found the link's receive ring full") \
  X(kDropTxFailed, "drop_tx_failed", "Packets that the link refused to send") \
  X(kDropNoBuffer, "drop_no_buffer", "Packets for which no buffer was free") \
  X(kDropNoNeighbour, "drop_no_neighbour", "Packets with no route, or whose next hop did not answer") \
  X(kDropQueueFull, "drop_queue_full", "Packets that found a queue between threads full")

#define VERBSD_ROCE_COUNTERS(X) \
  X(kLocalPkts, "local_pkts", "Packets sent that never left the daemon") \
  X(kGsoPkts, "gso_pkts", "Packets sent as segments of a UDP GSO burst") \
  X(kRetransmittedPkts, "retransmitted_pkts", "Request packets retransmitted") \
  X(kDuplicateRequest, "duplicate_request", "Duplicate request packets received") \
  X(kOutOfSequence, "out_of_sequence", "Request packets that arrived after a gap") \
  X(kPacketSeqErr, "packet_seq_err", "Sequence NAKs received") \
  X(kImpliedNakSeqErr, "implied_nak_seq_err", "Gaps found in READ and atomic responses") \
  X(kLocalAckTimeoutErr, "local_ack_timeout_err", "ACK timeouts") \
  X(kRnrNakRetryErr, "rnr_nak_retry_err", "RNR NAKs received") \
  X(kReqTransportRetriesExceeded, "req_transport_retries_exceeded", "Work requests that exhausted their retries") \
  X(kReqRnrRetriesExceeded, "req_rnr_retries_exceeded", "Work requests that exhausted their RNR retries") \
  X(kRoceAdpRetrans, "roce_adp_retrans", "Probe retransmissions sent because a reply was overdue") \
  X(kNpEcnMarkedRocePackets, "np_ecn_marked_roce_packets", "Data packets that arrived marked for congestion") \
  X(kNpCnpSent, "np_cnp_sent", "Congestion notifications sent") \
  X(kRpCnpHandled, "rp_cnp_handled", "Congestion notifications that slowed a QP") \
  X(kRpCnpIgnored, "rp_cnp_ignored", "Congestion notifications received and ignored") \
  X(kBulkOffers, "bulk_offers", "Offers of a bulk leg sent") \
  X(kBulkLegs, "bulk_legs", "Bulk legs opened") \
  X(kBulkSentPkts, "bulk_sent_pkts", "Packets sent on a bulk leg for the first time") \
  X(kBulkRetransmittedPkts, "bulk_retransmitted_pkts", "Packets that a bulk leg retransmitted") \
  X(kBulkPlacedPkts, "bulk_placed_pkts", "Out-of-order packets placed in memory at once") \
  X(kBulkHeldPkts, "bulk_held_pkts", "Out-of-order packets buffered until the gap was filled") \
  X(kBulkDuplicatePkts, "bulk_duplicate_pkts", "Duplicate packets received on a bulk leg") \
  X(kBulkProbes, "bulk_probes", "Times a bulk leg asked a silent peer for its status") \
  X(kBulkResyncs, "bulk_resyncs", "Times a bulk leg skipped packets to resynchronise with its peer") \
  X(kDropBulkRefused, "drop_bulk_refused", "Bulk leg packets with the wrong version or QP, or received while the leg is disabled") \
  X(kDropBulkNoRoom, "drop_bulk_no_room", "Bulk leg packets that were too far ahead, or found no free buffer") \
  X(kDropNotRoce, "drop_not_roce", "Packets other than UDP to port 4791") \
  X(kDropBadIcrc, "drop_bad_icrc", "Packets with a wrong ICRC") \
  X(kDropUncutProbe, "drop_uncut_probe", "A peer's GSO probes that arrived unsegmented") \
  X(kDropBadVersion, "drop_bad_version", "Packets with an unknown transport header version") \
  X(kDropBadOpcode, "drop_bad_opcode", "Packets with an unknown opcode or AETH syndrome") \
  X(kDropBadLength, "drop_bad_length", "Packets whose length their opcode does not allow") \
  X(kDropBadPkey, "drop_bad_pkey", "Packets outside the default partition") \
  X(kDropBadQkey, "drop_bad_qkey", "Packets with a wrong Q_Key") \
  X(kDropUnknownQp, "drop_unknown_qp", "Packets for a QP that this port lacks") \
  X(kDropQpState, "drop_qp_state", "Packets for a QP that is not ready to receive") \
  X(kDropClientStalled, "drop_client_stalled", "Packets for a stalled client that found no room") \
  X(kDropWrongService, "drop_wrong_service", "Packets whose opcode is for another QP type") \
  X(kDropWrongPeer, "drop_wrong_peer", "Packets not from the QP's peer") \
  X(kDropShortReceive, "drop_short_receive", "Datagrams longer than the receive posted for them") \
  X(kDropUcBrokenMessage, "drop_uc_broken_message", "The remaining packets of a UC message that lost a packet, found no receive or was refused") \
  X(kDropStaleResponse, "drop_stale_response", "Responses and CM messages that match nothing outstanding") \
  X(kDropBadMad, "drop_bad_mad", "MADs that are not a known CM message") \
  X(kCmMtuRejects, "cm_mtu_rejects", "Connection requests rejected because their path MTU exceeded the port's")

#define VERBSD_IWARP_COUNTERS(X) \
  X(kMpaStartupErrors, "mpa_startup_errors", "Connections whose MPA request or reply was invalid or never arrived") \
  X(kMpaFallbacks, "mpa_fallbacks", "Connections retried with MPA revision 1") \
  X(kPortMapperRequests, "port_mapper_requests", "Requests that the port mapper answered") \
  X(kPortMapperRedirects, "port_mapper_redirects", "Connections that a peer's port mapper sent to another TCP port") \
  X(kDropBadPortMapping, "drop_bad_port_mapping", "Malformed datagrams for the port mapper, counted on the first iWARP device") \
  X(kConnectionsLost, "connections_lost", "Connections that were reset, cut short or timed out") \
  X(kTcpActiveOpens, "tcp_active_opens", "Connections that verbsd initiated (verbsd's own TCP)") \
  X(kTcpPassiveOpens, "tcp_passive_opens", "Connections that a peer initiated (verbsd's own TCP)") \
  X(kTcpInSegs, "tcp_in_segs", "Well-formed segments received (verbsd's own TCP)") \
  X(kTcpOutSegs, "tcp_out_segs", "TCP segments sent") \
  X(kTcpRetransSegs, "tcp_retrans_segs", "TCP segments retransmitted") \
  X(kTcpOutOfOrder, "tcp_out_of_order", "Segments that arrived after a gap (verbsd's own TCP)") \
  X(kTcpFastRecoveries, "tcp_fast_recoveries", "Losses detected without a timeout (verbsd's own TCP)") \
  X(kTcpLossProbes, "tcp_loss_probes", "Tail loss probes sent (verbsd's own TCP)") \
  X(kTcpTimeouts, "tcp_timeouts", "Retransmission timeouts (verbsd's own TCP)") \
  X(kTcpWindowProbes, "tcp_window_probes", "Zero-window probes sent (verbsd's own TCP)") \
  X(kTcpKeepAlives, "tcp_keep_alives", "Keep-alive probes sent (verbsd's own TCP)") \
  X(kTcpChallengeAcks, "tcp_challenge_acks", "Suspect RSTs and SYNs answered with a challenge ACK (verbsd's own TCP)") \
  X(kTcpOutRsts, "tcp_out_rsts", "Resets sent (verbsd's own TCP)") \
  X(kTcpInRsts, "tcp_in_rsts", "Connections that the peer refused or reset (verbsd's own TCP)") \
  X(kTcpGaveUp, "tcp_gave_up", "Connections that timed out (verbsd's own TCP)") \
  X(kDropTcpChecksum, "drop_tcp_checksum", "Segments with a wrong checksum (verbsd's own TCP)") \
  X(kDropTcpHeader, "drop_tcp_header", "Segments with invalid options, flags or ports (verbsd's own TCP)") \
  X(kDropTcpSequence, "drop_tcp_sequence", "Segments outside the receive window (verbsd's own TCP)") \
  X(kDropTcpAck, "drop_tcp_ack", "Segments with a missing or invalid acknowledgment (verbsd's own TCP)") \
  X(kDropTcpTimestamp, "drop_tcp_timestamp", "Segments with a missing or old timestamp (verbsd's own TCP)") \
  X(kDropTcpReassembly, "drop_tcp_reassembly", "Segments for a stream with too many gaps (verbsd's own TCP)") \
  X(kDropTcpNoConnection, "drop_tcp_no_connection", "Segments that match no connection or listener (verbsd's own TCP)") \
  X(kDropTcpBacklog, "drop_tcp_backlog", "SYNs for a listener whose backlog was full (verbsd's own TCP)")

#define VERBSD_DEVICE_COUNTERS(X) \
  X(kRefusedCommands, "refused_commands", "Commands answered with an error") \
  X(kSysfsErrors, "sysfs_errors", "Updates of the sysfs tree that failed, as in a full runtime directory") \
  X(kCmConnects, "cm_connects", "Connection requests sent") \
  X(kCmRequests, "cm_requests", "Connection requests given to a listener") \
  X(kCmEstablished, "cm_established", "Connections established, in either role") \
  X(kCmRejected, "cm_rejected", "Connections that the peer rejected") \
  X(kCmFailed, "cm_failed", "Connections that timed out or broke while being set up") \
  X(kCmDisconnected, "cm_disconnected", "Connections that ended while their CM ID was open") \
  X(kBadWorkRequests, "bad_work_requests", "Malformed work requests") \
  X(kCorruptRings, "corrupt_rings", "Shared-memory rings found with an invalid index") \
  X(kCqOverruns, "cq_overruns", "Completion queues that overflowed") \
  X(kCompletionEvents, "completion_events", "Completion events delivered") \
  X(kLostEvents, "lost_events", "Events for a channel that the program had closed") \
  X(kMemoryCalls, "memory_calls", "System calls made to access application memory") \
  X(kMemoryStalls, "memory_stalls", "Accesses to application memory that held a client back") \
  X(kMemoryFaults, "memory_faults", "Accesses to application memory that failed") \
  X(kSharedPageBytes, "shared_page_bytes", "Bytes transferred through shared pages") \
  X(kFaultDropped, "fault_dropped", "Packets or FPDUs that an injected fault dropped, or had no room to delay") \
  X(kFaultDelayed, "fault_delayed", "Packets or FPDUs that an injected fault delayed") \
  X(kFaultReordered, "fault_reordered", "Packets or FPDUs that an injected fault reordered") \
  X(kFaultDuplicated, "fault_duplicated", "Packets or FPDUs that an injected fault duplicated") \
  X(kFaultCorrupted, "fault_corrupted", "Packets or FPDUs that an injected fault corrupted") \
  X(kFaultThrottled, "fault_throttled", "Packets or FPDUs that passed an injected rate limit") \
  X(kFaultMarked, "fault_marked", "Packets or FPDUs that an injected fault marked for congestion") \
  X(kFaultPartitioned, "fault_partitioned", "Packets, FPDUs and connection attempts lost to an injected partition or port failure") \
  X(kFaultStatuses, "fault_statuses", "Work requests that an injected fault gave an error status") \
  X(kFaultEvents, "fault_events", "Injected fatal events of a QP, a CQ or a device context") \
  X(kFaultPortDowns, "fault_port_downs", "Times an injected fault took the port down for a device context") \
  X(kFaultCalls, "fault_calls", "Calls that an injected fault made fail") \
  X(kCheckFindings, "check_findings", "Misuses of the verbs that the checker found")
// clang-format on

namespace verbsd {

struct CounterInfo {
  std::string_view name;
  std::string_view help;
  // These say whether a device of that transport reports the counter.
  bool on_roce = true;
  bool on_iwarp = true;
};

// clang-format off
#define VERBSD_ID(id, name, help) id,
#define VERBSD_SENT_ID(id, number, name, description) kSent##id,
#define VERBSD_RCVD_ID(id, number, name, description) kRcvd##id,
enum class PortCounter : uint8_t {
  VERBSD_PORT_COUNTERS(VERBSD_ID) VERBSD_ROCE_COUNTERS(VERBSD_ID) VERBSD_IWARP_COUNTERS(VERBSD_ID)
  VERBSD_SENT_TERMINATES(VERBSD_SENT_ID)
  VERBSD_SENT_TERMINATES(VERBSD_RCVD_ID) VERBSD_RECEIVE_ONLY_TERMINATES(VERBSD_RCVD_ID)
};
enum class DeviceCounter : uint8_t { VERBSD_DEVICE_COUNTERS(VERBSD_ID) };

#define VERBSD_BOTH_INFO(id, name, help) CounterInfo{name, help},
#define VERBSD_ROCE_INFO(id, name, help) CounterInfo{name, help, true, false},
#define VERBSD_IWARP_INFO(id, name, help) CounterInfo{name, help, false, true},
#define VERBSD_SENT_INFO(id, number, name, description) \
  VERBSD_IWARP_INFO(id, "terminate_sent_" name, "TERMINATEs sent for " description)
#define VERBSD_RCVD_INFO(id, number, name, description) \
  VERBSD_IWARP_INFO(id, "terminate_rcvd_" name, "TERMINATEs received for " description)
inline constexpr auto kPortCounterInfo = std::to_array({
  VERBSD_PORT_COUNTERS(VERBSD_BOTH_INFO) VERBSD_ROCE_COUNTERS(VERBSD_ROCE_INFO) VERBSD_IWARP_COUNTERS(VERBSD_IWARP_INFO)
  VERBSD_SENT_TERMINATES(VERBSD_SENT_INFO)
  VERBSD_SENT_TERMINATES(VERBSD_RCVD_INFO) VERBSD_RECEIVE_ONLY_TERMINATES(VERBSD_RCVD_INFO)
});
inline constexpr auto kDeviceCounterInfo = std::to_array({VERBSD_DEVICE_COUNTERS(VERBSD_BOTH_INFO)});
// clang-format on

inline std::string_view NameOf(PortCounter counter) {
  return kPortCounterInfo.at(static_cast<size_t>(counter)).name;
}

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

// The counter for the reason that a packet was dropped. It is empty if the packet was accepted.
using Drop = Failure<PortCounter>;

}  // namespace verbsd
