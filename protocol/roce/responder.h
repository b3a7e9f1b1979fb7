#pragma once

#include <cstdint>
#include <optional>

#include <boost/circular_buffer.hpp>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/leg.h"
#include "protocol/roce/reassembler.h"
#include "protocol/wire/psn.h"

namespace verbsd::roce {

// The half of an RC QP that carries out the peer's requests (IBTA 9.7.4 and 9.7.5).
class Responder {
 public:
  Responder(QueuePair& qp, bulk::Leg& leg) : qp_(qp), leg_(leg), reassembler_(qp) {}

  void Start(wire::Psn first_psn);
  // Takes up a new max_dest_rd_atomic.
  void Resize();
  void Stop();

  void OnRequest(const wire::Packet& packet);
  // For a packet that the leg cannot deliver yet. True if its payload has been placed.
  bool PlaceEarly(const wire::Packet& packet);
  // Places the data of the requests so far.
  void Flush();
  // Ends a run of requests: flushes, and acknowledges them all at once.
  void EndReceiveBatch();
  uint32_t Transmit(uint32_t budget);
  // Sends again what the leg has lost, if it still can.
  void Resend(const bulk::Sender::Run& lost);

  // No NAK or response is due, and no message is under way.
  bool owes_only_an_ack() const {
    return syndrome_due_ == wire::Aeth::kAck && !responding_ && !reassembler_.in_message();
  }
  bool responding() const { return responding_; }
  wire::Psn expected_psn() const { return expected_; }
  // The ACK that covers all it has carried out, if that is anything.
  std::optional<wire::Packet> LastAck() const;

 private:
  // A READ or atomic, kept so that its response can be sent, and sent again.
  struct Resource {
    wire::Opcode opcode{};
    wire::Psn first;
    wire::Psn end;
    uint32_t msn = 0;
    std::optional<uint64_t> original_value;  // An atomic's result.
    bool answered = false;                   // The requester could have all of it.

    // The response being sent: a duplicate request can ask for the end alone.
    bool pending = true;
    bool on_leg = false;  // It goes the way that its request came.
    wire::Psn start;
    wire::Reth source;
    uint32_t sent = 0;
  };

  void OnDuplicate(wire::Psn psn, const wire::Packet& packet);
  void OnSegment(const wire::Packet& packet);
  Failure<RequestFault> Execute(const wire::Packet& packet);
  Failure<RequestFault> Dispatch(const wire::Packet& packet, Resource& resource);
  Failure<RequestFault> Read(const wire::Packet& packet, Resource& resource);
  Failure<RequestFault> Atomic(const wire::Packet& packet, Resource& resource);
  Failure<RequestFault> AtomicWrite(const wire::Packet& packet);
  Failure<RequestFault> CheckFlush(const wire::Packet& packet) const;
  Failure<RequestFault> Authorize(const wire::Packet& packet, unsigned access,
                                  const wire::Reth& range, verbs::Location* out = nullptr) const;
  void FailRequest(RequestFault fault);

  uint32_t Respond(Resource& resource, uint32_t budget, bulk::Sender* leg);
  uint32_t SendResponses(const Resource& resource, uint32_t index, uint32_t count,
                         bulk::Sender* leg);
  std::optional<verbs::Location> Locate(const Resource& resource, uint32_t offset,
                                        uint32_t length) const;
  void OweAck(const wire::Packet& packet);
  wire::Packet Acknowledgement(uint8_t syndrome) const;
  void SendAcknowledgement();

  QueuePair& qp_;
  bulk::Leg& leg_;
  Reassembler reassembler_;
  wire::Psn expected_;
  uint32_t msn_ = 0;
  boost::circular_buffer<Resource> resources_;
  bool responding_ = false;              // Some resource may be pending.
  std::optional<uint8_t> syndrome_due_;  // Goes out after the responses, which it must not pass.
  bool awaiting_retry_ = false;          // A NAK has asked for `expected_`, and one is enough.
  std::optional<RequestFault> fault_;    // Fails the QP once its NAK has gone.
};

}  // namespace verbsd::roce
