#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/failure.h"
#include "protocol/iwarp/fault.h"
#include "protocol/time.h"
#include "protocol/wire/fpdu.h"
#include "protocol/wire/mpa_frame.h"

namespace verbsd::iwarp {

// The operator's settings. config::IwarpSettings describes each.
struct Options {
  uint8_t mpa_revision = 2;
  bool crc = true;
  bool markers = false;
  bool peer_to_peer = true;
  bool extensions = true;
  Duration receive_wait = std::chrono::seconds(1);
  Duration timeout = std::chrono::seconds(30);
};

// The parameters that an application passes to rdma_connect or rdma_accept.
struct ConnectParams {
  uint16_t ird = 0;  // The limit on inbound Read and Atomic Requests outstanding.
  uint16_t ord = 0;  // The limit on outbound ones.
  std::vector<uint8_t> private_data;
};

// The result of MPA startup, from one end's point of view.
struct NegotiatedParams {
  Options options;
  bool initiator = false;
  wire::Framing sending;
  wire::Framing receiving;
  uint16_t ird = 0;
  uint16_t ord = 0;
  // The opcode of the ready-to-receive (RTR) message, in the peer-to-peer model. The initiator may
  // choose another that the reply lists.
  std::optional<wire::RdmapOpcode> rtr;
  // MPA does not name the peer's make, but its choice of RTR options rules most makes out.
  bool may_be_siw = false;
  bool may_probe = false;  // It may be siw, and has said that it has room for a Read Request.
  bool aligns_fpdus = false;
  // The MPA Reply Frame. The QP sends it, so that the QP is running before the peer can send.
  std::vector<uint8_t> reply;
  // This is set if the initiator cannot comply with the reply, and must send a Terminate.
  std::optional<Fault> error;
};

// MPA's Startup Phase (RFC 5044 7.1, RFC 6581). It reads no further than the peer's frame, so a QP
// can take the stream over. The caller enforces the timeout.
class Startup {
 public:
  enum class State : uint8_t {
    kWaiting,    // The peer's frame has not arrived.
    kRequested,  // The responder must now call Accept or Reject.
    kAccepted,
    kRejected,
    kClosed,  // The peer closed without a frame, as a revision 1 responder does (RFC 6581 10).
    kFailed,
  };

  // Starts as the responder.
  Startup(ByteStream& stream, const Options& options) : stream_(stream), options_(options) {}
  // Starts as the initiator.
  Startup(ByteStream& stream, const Options& options, const ConnectParams& params);

  // The caller must call this whenever the stream is ready.
  State Poll();
  State state() const { return state_; }
  bool has_sent_frame() const { return unsent_.empty(); }
  const char* failure() const { return failure_; }

  // This is valid once the peer's frame has arrived. An unstated IRD or ORD reads as our maximum.
  const ConnectParams& peer_params() const { return peer_params_; }
  // Only an initiator in state kAccepted may call this.
  NegotiatedParams Negotiated() const;

  NegotiatedParams Accept(const ConnectParams& params);
  void Reject(Bytes private_data);

 private:
  bool ReadUpTo(size_t size);
  Failure<const char*> CheckHeader() const;
  bool peer_is_enhanced() const;
  bool uses_crc() const;
  void OnFrame();
  NegotiatedParams NegotiateCommon(const ConnectParams& params) const;
  bool PeerMayBeSiw() const;
  bool PeerMayBeIntel() const;
  std::optional<wire::EnhancedData> Answer(uint16_t ird, uint16_t ord) const;
  std::vector<uint8_t> Frame(uint8_t flags, std::optional<wire::EnhancedData> enhanced,
                             Bytes private_data) const;
  void Fail(const char* why);

  ByteStream& stream_;
  Options options_;
  std::optional<ConnectParams> initiator_params_;  // This is empty at the responder.
  State state_ = State::kWaiting;
  const char* failure_ = "";
  std::vector<uint8_t> unsent_;
  std::vector<uint8_t> received_;
  wire::MpaFrameHeader peer_header_;
  std::optional<wire::EnhancedData> peer_enhanced_;
  ConnectParams peer_params_;
};

}  // namespace verbsd::iwarp
