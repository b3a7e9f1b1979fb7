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

struct RtrForm {
  uint32_t flag;
  RdmapOpcode opcode;
};

// The cheapest first. Few devices have the last.
constexpr std::array<RtrForm, 3> kRtrForms{{{EnhancedData::kRtrWrite, RdmapOpcode::kWrite},
                                            {EnhancedData::kRtrRead, RdmapOpcode::kReadRequest},
                                            {EnhancedData::kRtrSend, RdmapOpcode::kSend}}};

std::optional<RtrForm> BestRtrForm(EnhancedData offer) {
  for (const RtrForm& form : kRtrForms) {
    if (offer.has(form.flag)) return form;
  }
  return std::nullopt;
}

}  // namespace

Startup::Startup(ByteStream& stream, const Options& options, const Terms& terms)
    : stream_(stream), options_(options), requested_(terms) {
  constexpr uint32_t kEveryForm = EnhancedData::kPeerToPeer | EnhancedData::kRtrWrite |
                                  EnhancedData::kRtrRead | EnhancedData::kRtrSend;
  std::optional<EnhancedData> enhanced;
  if (options.mpa_revision >= 2) {
    enhanced = EnhancedData::From(terms.ird, terms.ord, options.peer_to_peer ? kEveryForm : 0);
  }
  unsent_ = Frame(0, enhanced, terms.private_data);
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

Failure<const char*> Startup::CheckHeader() const {
  const Header& header = peer_header_;
  if (header.key != (requested_ ? Header::kReply : Header::kRequest)) {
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
  peer_terms_ = {kMaxIrd, kMaxIrd};
  if (peer_is_enhanced()) {
    const EnhancedData& enhanced = peer_enhanced_.emplace(Take<EnhancedData>(data));
    peer_terms_ = {std::min(enhanced.ird(), kMaxIrd), std::min(enhanced.ord(), kMaxIrd)};
  }
  peer_terms_.private_data.assign(data.begin(), data.end());
  if (!requested_) {
    state_ = State::kRequested;
  } else {
    state_ = (peer_header_.flags & Header::kReject) ? State::kRejected : State::kAccepted;
  }
}

Agreement Startup::Agree(const Terms& terms) const {
  const bool crc = uses_crc();
  return {.options = options_,
          .initiator = requested_.has_value(),
          .sending = {crc, (peer_header_.flags & Header::kMarkers) != 0},
          .receiving = {crc, options_.markers},
          .ird = terms.ird,
          .ord = std::min(terms.ord, peer_terms_.ird)};
}

Agreement Startup::Conclude() const {
  Agreement agreement = Agree(requested_.value());
  if (!peer_enhanced_) return agreement;
  if (peer_enhanced_->ord() != EnhancedData::kUnstated) {
    agreement.ird = std::max(agreement.ird, peer_terms_.ord);
    if (peer_enhanced_->ord() > kMaxIrd) agreement.objection = wire::TermError::kMpaIrd;
  }
  if (peer_enhanced_->has(EnhancedData::kPeerToPeer)) {
    if (const auto form = BestRtrForm(*peer_enhanced_)) {
      agreement.rtr = form->opcode;
    } else {
      agreement.objection = wire::TermError::kMpaRtr;
    }
  }
  return agreement;
}

// It names one form of RTR, so that it can tell that message from the application's first.
Agreement Startup::Accept(const Terms& terms) {
  Agreement agreement = Agree(terms);
  std::optional<EnhancedData> enhanced;
  if (peer_enhanced_) {
    uint32_t flags = 0;
    if (peer_enhanced_->has(EnhancedData::kPeerToPeer)) {
      const RtrForm form = BestRtrForm(*peer_enhanced_).value_or(kRtrForms.front());
      flags = EnhancedData::kPeerToPeer | form.flag;
      agreement.rtr = form.opcode;
      if (form.opcode == RdmapOpcode::kReadRequest && agreement.ird == 0) agreement.ird = 1;
    }
    const auto answer = [](uint16_t theirs, uint16_t ours) {
      return theirs == EnhancedData::kUnstated ? theirs : ours;
    };
    enhanced = EnhancedData::From(answer(peer_enhanced_->ord(), agreement.ird),
                                  answer(peer_enhanced_->ird(), agreement.ord), flags);
  }
  agreement.reply = Frame(0, enhanced, terms.private_data);
  state_ = State::kAccepted;
  return agreement;
}

void Startup::Reject(Bytes private_data) {
  unsent_ = Frame(Header::kReject, peer_enhanced_ ? std::optional(EnhancedData{}) : std::nullopt,
                  private_data);
  state_ = State::kRejected;
  Poll();
}

// A reply repeats the request's wish for CRCs, since Linux's siw goes by the reply alone.
std::vector<uint8_t> Startup::Frame(uint8_t flags, std::optional<EnhancedData> enhanced,
                                    Bytes private_data) const {
  if (options_.markers) flags |= Header::kMarkers;
  if (uses_crc()) flags |= Header::kCrc;
  if (enhanced) flags |= Header::kEnhanced;
  const Bytes prefix = enhanced ? AsBytes(*enhanced) : Bytes();
  std::vector<uint8_t> frame;
  Append(frame, AsBytes(Header{requested_ ? Header::kRequest : Header::kReply, flags,
                               requested_ ? options_.mpa_revision : peer_header_.revision,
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
