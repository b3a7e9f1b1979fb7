#pragma once

#include <cstddef>
#include <cstdint>

#include <boost/circular_buffer.hpp>

#include "protocol/iwarp/fault.h"
#include "protocol/iwarp/fpdu_writer.h"
#include "protocol/verbs/queue_pair.h"

namespace verbsd::iwarp {

// Turns send WRs into RDMAP messages, handles the responses, and completes the WRs in order
// (RFC 5040 5.5). A Send or Write is complete once TCP has accepted it (RFC 5041 5.4).
class Requester {
 public:
  Requester(verbs::QueuePair& qp, FpduWriter& writer, uint16_t ord);

  void SendRtr(wire::RdmapOpcode rtr);
  // Sends all or part of one message. The writer must have room.
  Progress Transmit();
  // Handles a Read Response or an Atomic Response.
  Failure<Fault> OnResponse(const wire::Segment& segment);
  // Completes the finished WRs in order, and stops at one that has failed.
  void Complete();
  bool oldest_has_failed() const;

  // Sets the status of the WR that a Terminate refers to. Returns false if it has completed.
  bool FailMatchingRequest(const wire::Segment& segment, ibv_wc_status status);
  bool FailOldestRequest(ibv_wc_status status);
  // Passes each WR in progress to `flush`, oldest first, and forgets it.
  void Stop(auto flush) {
    for (const Request& request : requests_) flush(request.work);
    requests_.clear();
    outstanding_.clear();
    sent_ = 0;
  }

  bool in_message() const { return in_message_; }
  bool awaits_responses() const { return !outstanding_.empty(); }
  bool is_full() const { return requests_.full(); }
  bool is_idle() const { return requests_.empty() && outstanding_.empty(); }

 private:
  struct Request {
    verbs::SendRequest work;
    uint32_t msn = 0;
    uint32_t progress = 0;  // The bytes sent so far, or for a Read the bytes placed.
    uint64_t end = 0;       // The stream position after the message's last byte.
    bool answered = false;

    wire::MemoryKey sink_stag() const { return wire::MemoryKey{msn}; }
  };

  bool MayStart(Request& request);
  Progress SendData(Request& request);
  void SendReadRequest(Request& request);
  void SendAtomicRequest(Request& request);
  Failure<Fault> Place(Request& request, uint32_t offset, Bytes data, bool last);

  verbs::QueuePair& qp_;
  FpduWriter& writer_;
  const uint16_t ord_;
  boost::circular_buffer<Request> requests_;
  size_t sent_ = 0;  // The number of requests that the writer has taken in full.
  bool in_message_ = false;
  boost::circular_buffer<Request*> outstanding_;  // Reads and atomics that await a response.
  Request rtr_;
};

}  // namespace verbsd::iwarp
