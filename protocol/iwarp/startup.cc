#include "protocol/iwarp/startup.h"

#include <algorithm>
#include <array>

#include "protocol/verbs/limits.h"

namespace verbsd::iwarp {
namespace {

using wire::EnhancedData;
using wire::RdmapOpcode;
using Header = wire::MpaFrameHeader;

constexpr uint16_t kMaxIrd = verbs::kMaxReadsAndAtomics;

struct RtrOption {
  uint32_t flag;
  RdmapOpcode opcode;
};

// The RTR options in order of preference, cheapest first. Few RNICs support the Send.
constexpr std::array<RtrOption, 3> kRtrOptions{{{EnhancedData::kRtrWrite, RdmapOpcode::kWrite},
                                                {EnhancedData::kRtrRead, RdmapOpcode::kReadRequest},
                                                {EnhancedData::kRtrSend, RdmapOpcode::kSend}}};

std::optional<RdmapOpcode> BestRtr(uint32_t flags) {
  for (const RtrOption& rtr : kRtrOptions) {
    if (flags & rtr.flag) return rtr.opcode;
  }
  return std::nullopt;
}

// Returns whether an IRD or ORD on the wire promises or asks for at least one Read.
bool IsStated(uint16_t depth) { return depth != 0 && depth != EnhancedData::kNotNegotiated; }

}  // namespace

// The request asks for room for one Read even if the application wants none, because the RTR may
// be a Read, and so is the probe of SiwGuard.
Startup::Startup(ByteStream& stream, const Options& options, const ConnectParams& params)
    : stream_(stream), options_(options), initiator_params_(params) {
  constexpr uint32_t kAllRtrOptions = EnhancedData::kPeerToPeer | EnhancedData::kAnyRtr;
  std::optional<EnhancedData> enhanced;
  if (options.mpa_revision >= 2) {
    enhanced = EnhancedData::From(params.ird, std::max<uint16_t>(params.ord, 1),
                                  options.peer_to_peer ? kAllRtrOptions : 0);
  }
  unsent_ = Frame(0, enhanced, params.private_data);
}

Startup::State Startup::Poll() {
  if (!unsent_.empty()) DropFront(unsent_, stream_.Write(unsent_));
  if (state_ != State::kWaiting || !ReadUpTo(sizeof(Header))) return state_;
  Bytes frame = received_;
  peer_header_ = Take<Header>(frame);
  if (const auto failure = CheckHeader()) {
    Fail(*failure);
  } else if (ReadUpTo(sizeof(Header) + peer_header_.private_data_length)) {
    OnFrame();
  }
  return state_;
}

bool Startup::ReadUpTo(size_t size) {
  std::array<uint8_t, Header::kMaxPrivateData> buffer;
  while (received_.size() < size) {
    const size_t count = stream_.Read(MutableBytes(buffer).first(size - received_.size()));
    if (count == 0) break;
    Append(received_, Bytes(buffer).first(count));
  }
  if (received_.size() >= size) return true;
  if (stream_.condition() == ByteStream::Condition::kOpen) return false;
  Fail("the peer closed the connection");
  if (received_.empty()) state_ = State::kClosed;
  return false;
}

// Checks the Key, Rev and PD_Length fields (RFC 5044 7.1.1, RFC 6581 6).
Failure<const char*> Startup::CheckHeader() const {
  const Header& header = peer_header_;
  if (header.key != (initiator_params_ ? Header::kReply : Header::kRequest)) {
    return "the peer does not speak MPA";
  }
  if (header.revision == 0 || header.revision > options_.mpa_revision) {
    return "the peer speaks another revision of MPA";
  }
  if (header.private_data_length > Header::kMaxPrivateData ||
      (peer_is_enhanced() && header.private_data_length < sizeof(EnhancedData))) {
    return "the peer's private data has an impossible length";
  }
  return {};
}

bool Startup::peer_is_enhanced() const {
  return peer_header_.revision >= 2 && (peer_header_.flags & Header::kEnhanced);
}

bool Startup::uses_crc() const { return options_.crc || (peer_header_.flags & Header::kCrc); }

void Startup::OnFrame() {
  Bytes data = Bytes(received_).subspan(sizeof(Header));
  peer_params_ = {kMaxIrd, kMaxIrd};
  if (peer_is_enhanced()) {
    const EnhancedData& enhanced = peer_enhanced_.emplace(Take<EnhancedData>(data));
    // Departure from RFC 6581, 9.1: the application sees these capped at the device's limit.
    peer_params_ = {std::min(enhanced.ird(), kMaxIrd), std::min(enhanced.ord(), kMaxIrd)};
  }
  peer_params_.private_data.assign(data.begin(), data.end());
  if (!initiator_params_) {
    state_ = State::kRequested;
  } else {
    state_ = (peer_header_.flags & Header::kReject) ? State::kRejected : State::kAccepted;
  }
}

// siw never uses markers or the Send. It answers an offer of every RTR option with the Write alone,
// and itself offers either none, or the Write and the Read (siw_cm.c).
bool Startup::PeerMayBeSiw() const {
  constexpr uint32_t kWrite = EnhancedData::kPeerToPeer | EnhancedData::kRtrWrite;
  if (!peer_enhanced_ || options_.markers || (peer_header_.flags & Header::kMarkers)) return false;
  const uint32_t flags = peer_enhanced_->flags();
  if (initiator_params_) return flags == (options_.peer_to_peer ? kWrite : 0);
  return flags == 0 || flags == (kWrite | EnhancedData::kRtrRead);
}

// Intel's RNICs offer the Write and the Read, and answer with the Read alone. They leave an FPDU
// that straddles TCP segments to their driver (irdma's cm.c and puda.c).
bool Startup::PeerMayBeIntel() const {
  constexpr uint32_t kRead = EnhancedData::kPeerToPeer | EnhancedData::kRtrRead;
  return peer_enhanced_ &&
         peer_enhanced_->flags() == (initiator_params_ ? kRead : kRead | EnhancedData::kRtrWrite);
}

NegotiatedParams Startup::NegotiateCommon(const ConnectParams& params) const {
  const bool crc = uses_crc();
  return {.options = options_,
          .initiator = initiator_params_.has_value(),
          .sending = {crc, (peer_header_.flags & Header::kMarkers) != 0},
          .receiving = {crc, options_.markers},
          .ird = params.ird,
          .ord = std::min(params.ord, peer_params_.ird),
          .may_be_siw = PeerMayBeSiw(),
          .aligns_fpdus = PeerMayBeIntel()};
}

// Applies the responder's IRD and ORD (RFC 6581 9.1), and its RTR options (9.2).
NegotiatedParams Startup::Negotiated() const {
  NegotiatedParams negotiated = NegotiateCommon(initiator_params_.value());
  if (!peer_enhanced_) return negotiated;
  negotiated.may_probe = negotiated.may_be_siw && IsStated(peer_enhanced_->ird());
  if (peer_enhanced_->ord() != EnhancedData::kNotNegotiated) {
    negotiated.ird = std::max(negotiated.ird, peer_params_.ord);
    if (peer_enhanced_->ord() > kMaxIrd) {
      negotiated.error = {wire::TermError::kMpaIrd,
                          "the peer wants more READs outstanding than the device allows"};
    }
  }
  negotiated.rtr = BestRtr(peer_enhanced_->flags());
  if (!negotiated.rtr && (options_.peer_to_peer || peer_enhanced_->flags() != 0)) {
    negotiated.error = {wire::TermError::kMpaRtr,
                        "the peer takes no ready-to-receive message: set iwarp.peer_to_peer off"};
  }
  return negotiated;
}

// The IRD is at least the initiator's ORD, within the device's limit, and leaves room for a Read
// as the RTR (RFC 6581 9.1).
NegotiatedParams Startup::Accept(const ConnectParams& params) {
  NegotiatedParams negotiated = NegotiateCommon(params);
  if (peer_enhanced_ && IsStated(peer_enhanced_->ord())) {
    negotiated.ird = std::max(negotiated.ird, peer_params_.ord);
  }
  if (peer_enhanced_ && (peer_enhanced_->flags() & EnhancedData::kRtrRead)) {
    negotiated.ird = std::max<uint16_t>(negotiated.ird, 1);
  }
  const std::optional<EnhancedData> enhanced = Answer(negotiated.ird, negotiated.ord);
  if (enhanced) {
    negotiated.rtr = BestRtr(enhanced->flags());
    // siw lowers its IRD to the ORD in our reply.
    negotiated.may_probe = negotiated.may_be_siw && IsStated(enhanced->ord());
  }
  negotiated.reply = Frame(0, enhanced, params.private_data);
  state_ = State::kAccepted;
  return negotiated;
}

// The application has given no IRD or ORD, so these are what the device could have granted.
void Startup::Reject(Bytes private_data) {
  unsent_ = Frame(Header::kReject, Answer(peer_params_.ord, peer_params_.ird), private_data);
  state_ = State::kRejected;
  Poll();
}

// A reply keeps the request's model, and lists every RTR option that the request offers, or one of
// its own if that offers none (RFC 6581 9.2).
std::optional<EnhancedData> Startup::Answer(uint16_t ird, uint16_t ord) const {
  if (!peer_enhanced_) return std::nullopt;
  uint32_t flags = peer_enhanced_->flags();
  if (flags == EnhancedData::kPeerToPeer) flags |= EnhancedData::kRtrWrite;
  const auto answer = [](uint16_t theirs, uint16_t ours) {
    return theirs == EnhancedData::kNotNegotiated ? theirs : ours;
  };
  return EnhancedData::From(answer(peer_enhanced_->ord(), ird), answer(peer_enhanced_->ird(), ord),
                            flags);
}

// Either end's C bit enables CRCs (RFC 5044 7.1.1). The reply repeats it, as siw reads only that.
std::vector<uint8_t> Startup::Frame(uint8_t flags, std::optional<EnhancedData> enhanced,
                                    Bytes private_data) const {
  if (options_.markers) flags |= Header::kMarkers;
  if (uses_crc()) flags |= Header::kCrc;
  if (enhanced) flags |= Header::kEnhanced;
  const Bytes prefix = enhanced ? AsBytes(*enhanced) : Bytes();
  std::vector<uint8_t> frame;
  Append(frame, AsBytes(Header{initiator_params_ ? Header::kRequest : Header::kReply, flags,
                               initiator_params_ ? options_.mpa_revision : peer_header_.revision,
                               static_cast<uint16_t>(prefix.size() + private_data.size())}));
  Append(frame, prefix);
  Append(frame, private_data);
  return frame;
}

void Startup::Fail(const char* why) {
  state_ = State::kFailed;
  failure_ = why;
}

}  // namespace verbsd::iwarp
