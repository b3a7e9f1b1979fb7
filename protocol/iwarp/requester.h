#pragma once

#include <cstddef>
#include <cstdint>

#include <boost/circular_buffer.hpp>

#include "protocol/iwarp/fault.h"
#include "protocol/iwarp/fpdu_writer.h"
#include "protocol/verbs/queue_pair.h"

namespace verbsd::iwarp {

// Turns the send queue into RDMAP messages, takes the responses, and completes requests in order.
// A Send or Write is complete once the stream has taken it (RFC 5040 5.5).
class Requester {
 public:
  Requester(verbs::QueuePair& qp, FpduWriter& writer, uint16_t ord);

  void SendRtr(wire::RdmapOpcode form);
  // Works on one message. There must be room.
  Progress Transmit();
  // Takes a Read Response or an Atomic Response.
  Failure<Fault> OnResponse(const wire::Segment& segment);
  // Completes what is done, up to a request that has failed.
  void Complete();
  bool oldest_has_failed() const;

  // Gives a status to the request that a Terminate is about. False if it has completed already.
  bool Blame(const wire::Segment& culprit, ibv_wc_status status);
  bool BlameOldest(ibv_wc_status status);
  // Gives up the requests in progress, oldest first.
  void Stop(auto flush) {
    for (const Request& request : requests_) flush(request.work);
    requests_.clear();
    awaited_.clear();
    sent_ = 0;
  }

  bool in_message() const { return in_message_; }
  bool is_full() const { return requests_.full(); }
  bool is_idle() const { return requests_.empty() && awaited_.empty(); }

 private:
  struct Request {
    verbs::SendRequest work;
    uint32_t msn = 0;
    uint32_t progress = 0;  // Bytes sent, or for a Read placed.
    uint64_t end = 0;       // Where it ends in the stream.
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
  size_t sent_ = 0;  // How many of them are wholly in the writer.
  bool in_message_ = false;
  boost::circular_buffer<Request*> awaited_;  // Responses come in the order of the requests.
  Request rtr_;
};

}  // namespace verbsd::iwarp
