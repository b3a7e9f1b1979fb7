#pragma once

#include <cstdint>
#include <optional>

#include <boost/circular_buffer.hpp>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/digests.h"
#include "protocol/roce/path.h"
#include "protocol/roce/reassembler.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce {

// The responder of an RC QP: it executes requests (IBTA 9.7.4) and answers them (IBTA 9.7.5).
class Responder {
 public:
  Responder(QueuePair& qp, Path& path) : qp_(qp), path_(path), reassembler_(qp) {}

  void Start(wire::Psn first_psn);
  void ResizeResources();
  void Stop();

  void OnRequest(const wire::Packet& packet);
  // Returns true if it placed the payload of a WRITE packet that the leg received out of order.
  bool PlaceOutOfOrder(const wire::Packet& packet);
  // Flushes the data of the requests so far to memory.
  void Flush();
  // Flushes, and sends one coalesced acknowledgement for the batch (IBTA 9.7.5.1.2).
  void EndReceiveBatch();
  // The caller has acknowledged the requests so far by other means.
  void CancelAck() { pending_syndrome_.reset(); }
  // The requests so far may not all be in memory, so not even LastAck may acknowledge them.
  void WithholdAcks() {
    CancelAck();
    msn_ = 0;
  }
  uint32_t Transmit(uint32_t budget);
  // Rebuilds responses that the bulk leg has lost, if their resource is still held.
  void Retransmit(const bulk::Sender::LostRange& lost, const Allowance& allowance);

  bool only_ack_pending() const {
    return pending_syndrome_ == wire::Aeth::kAck && !responding_ && !reassembler_.in_message();
  }
  // Returns whether it would execute a new message that starts at this PSN.
  bool is_ready_for(wire::Psn psn) const {
    return wire::WirePsn(psn) == wire::WirePsn(expected_) && !fault_ && !reassembler_.in_message();
  }
  bool Expects(const wire::Packet& packet) const {
    return packet.psn == wire::WirePsn(expected_) && !fault_;
  }
  bool responding() const { return responding_; }
  wire::Psn expected_psn() const { return expected_; }
  // Returns the ACK for all executed requests, or nothing if no message has completed.
  std::optional<wire::Packet> LastAck() const;

 private:
  // A responder resource (IBTA 9.4.5.3): it keeps a READ or atomic, with PSNs [first, end), so that
  // the response can be sent and retransmitted.
  struct Resource {
    wire::Opcode opcode{};
    wire::Psn first;
    wire::Psn end;
    uint32_t msn = 0;
    uint32_t srq = 0;
    std::optional<uint64_t> original_value;  // An atomic's result.
    bool fully_sent = false;                 // The whole response has been sent once.

    // These describe the current response. A duplicate READ can ask for only the tail.
    bool pending = true;
    bool on_leg = false;  // The request arrived on the bulk leg, so the response uses it.
    wire::Psn start;
    wire::Reth source;
    uint32_t sent = 0;
    bulk::Digests digests;
    wire::Psn first_bsn;  // The leg's earlier packets belong to an earlier response.
  };

  void OnDuplicate(wire::Psn psn, const wire::Packet& packet);
  Failure<RequestFault> EnterSrq(const wire::Packet& packet);
  void OnSendOrWrite(const wire::Packet& packet);
  Failure<RequestFault> OnReadOrAtomic(const wire::Packet& packet);
  Failure<RequestFault> Execute(const wire::Packet& packet, Resource& resource);
  Failure<RequestFault> AcceptRead(const wire::Packet& packet, Resource& resource);
  Failure<RequestFault> ExecuteAtomic(const wire::Packet& packet, Resource& resource);
  Failure<RequestFault> ExecuteAtomicWrite(const wire::Packet& packet);
  Failure<RequestFault> CheckFlush(const wire::Packet& packet) const;
  Failure<RequestFault> CheckAccess(const wire::Packet& packet, unsigned access,
                                    const wire::Reth& range, verbs::Location* out = nullptr) const;
  void FailRequest(RequestFault fault);

  uint32_t Respond(Resource& resource, const Allowance& allowance);
  std::optional<verbs::Gather> SourceOf(const Resource& resource, uint32_t index,
                                        uint32_t count) const;
  uint32_t SendResponses(const Resource& resource, uint32_t index, uint32_t count,
                         verbs::Gather& data, const Allowance& allowance,
                         bulk::Digests* digests = nullptr);
  std::optional<verbs::Location> TranslateSource(const Resource& resource, uint32_t offset,
                                                 uint32_t length) const;
  void ScheduleAck(const wire::Packet& packet);
  wire::Packet Acknowledgement(uint8_t syndrome) const;
  void SendAcknowledgement();

  QueuePair& qp_;
  Path& path_;
  Reassembler reassembler_;
  wire::Psn expected_;  // The ePSN.
  uint32_t msn_ = 0;
  uint32_t srq_ = 0;  // On XRC, the SRQ of the last new request.
  boost::circular_buffer<Resource> resources_;
  bool responding_ = false;                  // Some resource may be pending.
  std::optional<uint8_t> pending_syndrome_;  // This ACK or NAK follows the responses (IBTA C9-27).
  bool nak_outstanding_ = false;             // Only one NAK is sent for an ePSN (IBTA C9-114).
  std::optional<RequestFault> fault_;        // It fails the QP once its NAK has been sent.
};

}  // namespace verbsd::roce
