#include "daemon/cm/channel.h"
#include "daemon/cm/event_types.h"
#include "daemon/cm/id.h"

// An id as an operator sees it: in the counters, and in `verbsctl res`.
namespace verbsd::daemon {
namespace {

std::string Words(const SocketAddress& address) {
  const std::string ip = address.ip.ToString();
  return absl::StrCat(address.ip.is_v4() ? ip : "[" + ip + "]", ":", address.port);
}

const char* SpaceName(uint16_t space) {
  if (space == RDMA_PS_TCP) return "TCP";
  if (space == RDMA_PS_UDP) return "UDP";
  return space == RDMA_PS_IB ? "IB" : "IPOIB";
}

}  // namespace

void CmId::NoteOutcome(uint32_t event) {
  const auto note = [&](const char* outcome, DeviceCounter counter) {
    if (outcome_ == nullptr || std::string_view(outcome_) != outcome) local_.device->Count(counter);
    outcome_ = outcome;
    half_open_ = {};
  };
  switch (event) {
    case kConnectResponse:
    case kEstablished:
      return note("ESTABLISHED", DeviceCounter::kCmEstablished);
    case kRejected:
      return note("REJECTED", DeviceCounter::kCmRejected);
    case kUnreachable:
    case kConnectError:
      return note("FAILED", DeviceCounter::kCmFailed);
    case kDisconnected:
      return note("DISCONNECTED", DeviceCounter::kCmDisconnected);
    default:
      return;
  }
}

Row CmId::Describe() const {
  static constexpr std::array kStates{"IDLE",       "BOUND",         "LISTEN",
                                      "RESOLVING",  "ADDR_RESOLVED", "ROUTE_RESOLVED",
                                      "CONNECTING", "DEVICE_REMOVAL"};
  return channel_->peer().Owning(
      local_.device != nullptr ? local_.device->name() : "",
      {{"cm_idn", number_},
       {"state", outcome_ != nullptr ? outcome_ : kStates[static_cast<size_t>(state_)]},
       {"ps", SpaceName(binding_.space)},
       {"src_addr", state_ != State::kIdle ? Words(binding_.address) : ""},
       {"dst_addr", peer_ ? Words(*peer_) : ""}});
}

void CmChannel::List(Listing& listing) const {
  for (const CmId* id : ids_) listing.cm_ids.push_back(id->Describe());
}

}  // namespace verbsd::daemon
