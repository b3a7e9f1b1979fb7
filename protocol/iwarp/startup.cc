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

std::optional<RtrOption> BestRtrOption(EnhancedData offer) {
  for (const RtrOption& rtr : kRtrOptions) {
    if (offer.has(rtr.flag)) return rtr;
  }
  return std::nullopt;
}

}  // namespace

Startup::Startup(ByteStream& stream, const Options& options, const ConnectParams& params)
    : stream_(stream), options_(options), initiator_params_(params) {
  constexpr uint32_t kAllRtrOptions = EnhancedData::kPeerToPeer | EnhancedData::kRtrWrite |
                                      EnhancedData::kRtrRead | EnhancedData::kRtrSend;
  std::optional<EnhancedData> enhanced;
  if (options.mpa_revision >= 2) {
    enhanced =
        EnhancedData::From(params.ird, params.ord, options.peer_to_peer ? kAllRtrOptions : 0);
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

NegotiatedParams Startup::NegotiateCommon(const ConnectParams& params) const {
  const bool crc = uses_crc();
  return {.options = options_,
          .initiator = initiator_params_.has_value(),
          .sending = {crc, (peer_header_.flags & Header::kMarkers) != 0},
          .receiving = {crc, options_.markers},
          .ird = params.ird,
          .ord = std::min(params.ord, peer_params_.ird)};
}

// Applies the responder's IRD and ORD (RFC 6581 9.1), and its RTR options (9.2).
NegotiatedParams Startup::Negotiated() const {
  NegotiatedParams negotiated = NegotiateCommon(initiator_params_.value());
  if (!peer_enhanced_) return negotiated;
  if (peer_enhanced_->ord() != EnhancedData::kNotNegotiated) {
    negotiated.ird = std::max(negotiated.ird, peer_params_.ord);
    if (peer_enhanced_->ord() > kMaxIrd) negotiated.error = wire::TermError::kMpaIrd;
  }
  if (peer_enhanced_->has(EnhancedData::kPeerToPeer)) {
    if (const auto rtr = BestRtrOption(*peer_enhanced_)) {
      negotiated.rtr = rtr->opcode;
    } else {
      negotiated.error = wire::TermError::kMpaRtr;
    }
  }
  return negotiated;
}

// The reply names only one RTR option, as RFC 6581 9.2 allows, so that the RTR message can be told
// from the application's first. The IRD and ORD follow 9.1.
NegotiatedParams Startup::Accept(const ConnectParams& params) {
  NegotiatedParams negotiated = NegotiateCommon(params);
  std::optional<EnhancedData> enhanced;
  if (peer_enhanced_) {
    uint32_t flags = 0;
    if (peer_enhanced_->has(EnhancedData::kPeerToPeer)) {
      const RtrOption rtr = BestRtrOption(*peer_enhanced_).value_or(kRtrOptions.front());
      flags = EnhancedData::kPeerToPeer | rtr.flag;
      negotiated.rtr = rtr.opcode;
      if (rtr.opcode == RdmapOpcode::kReadRequest && negotiated.ird == 0) negotiated.ird = 1;
    }
    const auto answer = [](uint16_t theirs, uint16_t ours) {
      return theirs == EnhancedData::kNotNegotiated ? theirs : ours;
    };
    enhanced = EnhancedData::From(answer(peer_enhanced_->ord(), negotiated.ird),
                                  answer(peer_enhanced_->ird(), negotiated.ord), flags);
  }
  negotiated.reply = Frame(0, enhanced, params.private_data);
  state_ = State::kAccepted;
  return negotiated;
}

void Startup::Reject(Bytes private_data) {
  unsent_ = Frame(Header::kReject, peer_enhanced_ ? std::optional(EnhancedData{}) : std::nullopt,
                  private_data);
  state_ = State::kRejected;
  Poll();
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
