#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/failure.h"
#include "protocol/iwarp/options.h"
#include "protocol/wire/fpdu.h"
#include "protocol/wire/mpa_frame.h"
#include "protocol/wire/terminate.h"

namespace verbsd::iwarp {

// What one application brings to a connection.
struct Terms {
  uint16_t ird = 0;  // How many Read Requests and atomics it takes at once,
  uint16_t ord = 0;  // and how many it sends.
  std::vector<uint8_t> private_data;
};

// How a connection is to run, from one end's point of view.
struct Agreement {
  Options options;
  bool initiator = false;
  wire::Framing sending;
  wire::Framing receiving;
  uint16_t ird = 0;
  uint16_t ord = 0;
  // The empty message by which a peer-to-peer initiator says that it is ready to receive.
  std::optional<wire::RdmapOpcode> rtr;
  // The responder's reply, which is for the QP to send: it must be running before the peer is told.
  std::vector<uint8_t> reply;
  // The initiator cannot keep to the reply, and can only say so by Terminate.
  std::optional<wire::TermError> objection;
};

// MPA's startup phase (RFC 5044 7.1, RFC 6581). It reads no further than the peer's frame, so a QP
// can take the stream over. Whoever runs it keeps the time.
class Startup {
 public:
  enum class State : uint8_t {
    kWaiting,    // For the peer's frame.
    kRequested,  // The responder is to accept or reject.
    kAccepted,
    kRejected,
    kClosed,  // Before any of the peer's frame. Revision 1 answers revision 2 so.
    kFailed,
  };

  // As the responder.
  Startup(ByteStream& stream, const Options& options) : stream_(stream), options_(options) {}
  // As the initiator.
  Startup(ByteStream& stream, const Options& options, const Terms& terms);

  // To be called whenever the stream has news.
  State Poll();
  State state() const { return state_; }
  const char* failure() const { return failure_; }

  // Once the peer's frame has come. A limit that it did not state is the highest that we can have.
  const Terms& peer_terms() const { return peer_terms_; }
  // For an initiator that was accepted.
  Agreement Conclude() const;

  Agreement Accept(const Terms& terms);
  void Reject(Bytes private_data);

 private:
  bool ReadUpTo(size_t size);
  Failure<const char*> CheckHeader() const;
  bool peer_is_enhanced() const;
  bool uses_crc() const;
  void OnFrame();
  Agreement Agree(const Terms& terms) const;
  std::vector<uint8_t> Frame(uint8_t flags, std::optional<wire::EnhancedData> enhanced,
                             Bytes private_data) const;
  void Fail(const char* why);

  ByteStream& stream_;
  Options options_;
  std::optional<Terms> requested_;  // The initiator's own.
  State state_ = State::kWaiting;
  const char* failure_ = "";
  std::vector<uint8_t> unsent_;
  std::vector<uint8_t> received_;
  wire::MpaFrameHeader peer_header_;
  std::optional<wire::EnhancedData> peer_enhanced_;
  Terms peer_terms_;
};

}  // namespace verbsd::iwarp
