#include "protocol/wire/terminate.h"

#include <algorithm>
#include <array>

namespace verbsd::wire {
namespace {

struct TerminateControl {
  static constexpr uint8_t kLength = 0x80, kDdpHeader = 0x40, kRdmapHeader = 0x20;
  static constexpr uint8_t kSiwFlags = 0x07, kSiwDdpHeader = 0x02;

  Be16 error;
  uint8_t flags = 0;
  uint8_t reserved = 0;
};

#define VERBSD_OURS(id, number, name, description) \
  TermInfo{TermError::k##id, description, PortCounter::kRcvd##id, PortCounter::kSent##id},
#define VERBSD_THEIRS(id, number, name, description) \
  TermInfo{TermError::k##id, description, PortCounter::kRcvd##id},
constexpr std::array kErrors{VERBSD_SENT_TERMINATES(VERBSD_OURS)
                                 VERBSD_RECEIVE_ONLY_TERMINATES(VERBSD_THEIRS)};

// A local catastrophic error may have any code.
TermError ToKnownError(unsigned number) {
  const bool any_code = number >> 8 == 0x00 || number >> 8 == 0x10;
  return InfoOf(static_cast<TermError>(any_code ? number & 0xff00 : number)).error;
}

bool IncludesDdpHeader(TermError error) {
  const TermType type = TypeOf(error);
  return type == TermType::kRemoteProtection || type == TermType::kRemoteOperation ||
         type == TermType::kTaggedBuffer || type == TermType::kUntaggedBuffer;
}

}  // namespace

const TermInfo& InfoOf(TermError error) {
  const auto* found = std::ranges::find(kErrors, error, &TermInfo::error);
  return found != kErrors.end() ? *found : kErrors.back();
}

std::vector<uint8_t> EmitTerminate(TermError error, Bytes ulpdu) {
  TerminateControl control{static_cast<uint16_t>(error)};
  std::vector<uint8_t> message;
  const std::optional<Segment> segment =
      IncludesDdpHeader(error) ? ParseSegment(ulpdu) : std::nullopt;
  if (segment) {
    control.flags = TerminateControl::kLength | TerminateControl::kDdpHeader;
    size_t attached = segment->header_size();
    if (segment->opcode == RdmapOpcode::kReadRequest &&
        TypeOf(error) == TermType::kRemoteProtection) {
      control.flags |= TerminateControl::kRdmapHeader;
      attached = ulpdu.size();
    }
    Append(message, AsBytes(Be16(static_cast<uint16_t>(ulpdu.size()))));
    Append(message, ulpdu.first(attached));
  }
  message.insert(message.begin(), AsBytes(control).begin(), AsBytes(control).end());
  return message;
}

Terminate ParseTerminate(Bytes payload) {
  if (payload.size() < sizeof(TerminateControl)) return {};
  const auto control = Take<TerminateControl>(payload);
  const unsigned number = control.error;
  const TermError as_siw =
      ToKnownError((number & 0xf000) >> 4 | (number & 0x0f00) << 4 | (number & 0xff));
  const bool siw_flags = control.flags != 0 && (control.flags & ~TerminateControl::kSiwFlags) == 0;

  Terminate terminate{ToKnownError(number)};
  if (siw_flags || terminate.error == TermError::kUnknown) terminate.error = as_siw;
  const uint8_t has_header =
      siw_flags ? TerminateControl::kSiwDdpHeader : TerminateControl::kDdpHeader;
  if ((control.flags & has_header) && payload.size() > sizeof(Be16)) {
    terminate.segment = ParseSegment(payload.subspan(sizeof(Be16)));
  }
  return terminate;
}

}  // namespace verbsd::wire
