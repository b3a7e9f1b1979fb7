#include "protocol/roce/bulk/leg.h"

#include <algorithm>

namespace verbsd::roce::bulk {
namespace {

// An offer can be lost, and a standard peer never answers. Each wait is four times the last.
constexpr Duration kFirstOfferWait = std::chrono::milliseconds(2);
constexpr uint8_t kMaxOffers = 6;

}  // namespace

void Leg::OnPathChanged() {
  Close();
  pool_ = qp_.port().BulkPoolFor(qp_.path().destination);
  next_offer_ = {};
  offers_ = 0;
}

void Leg::Close() {
  ends_.reset();
  pool_ = nullptr;
}

// A short message gains little from selective retransmission, but much from filler.
uint32_t Leg::min_packets() const {
  return (ends_ ? ends_->sender.equalises_sizes() : qp_.port().prefers_equal_sizes()) ? 2 : 8;
}

void Leg::Offer(Time now) {
  if (pool_ == nullptr || offers_ == kMaxOffers || now < next_offer_) return;
  next_offer_ = now + kFirstOfferWait * (1 << 2 * offers_++);
  const wire::BulkOffer offer{.destination_qp = qp_.destination_qp(), .source_qp = qp_.number()};
  wire::Flow flow = qp_.path();
  flow.traffic_class = wire::WithEcn(flow.traffic_class, wire::Ecn::kNotEct);
  qp_.port().SendMad(flow, offer.ToMad());
  qp_.Count(PortCounter::kBulkOffers);
}

Drop Leg::Admit(const wire::Packet& packet) {
  const uint8_t version = SharedVersion(packet);
  if (pool_ == nullptr || version == 0) return PortCounter::kDropBulkRefused;
  if (ends_ == nullptr) {
    ends_ = std::make_unique<Ends>(qp_, *pool_, pool_->HostAt(qp_.path().destination));
    qp_.Count(PortCounter::kBulkLegs);
  }
  if (version == wire::kBulkVersion) {
    ends_->receiver.RaiseVersion(version);
    if (qp_.port().prefers_equal_sizes()) ends_->sender.EqualiseSizes();
  }
  if (packet.opcode != wire::Opcode::kBulkStatus) ends_->sender.ResetProbeBackoff();
  return {};
}

uint8_t Leg::SharedVersion(const wire::Packet& packet) const {
  if (packet.opcode == wire::Opcode::kBulkStatus) {
    return packet.seth.version <= wire::kBulkVersion ? packet.seth.version : 0;
  }
  if (packet.opcode != wire::Opcode::kBulkOffer) return wire::kFirstBulkVersion;
  Bytes payload = packet.payload;
  const auto offer = Take<wire::BulkOffer>(payload);
  const uint8_t version = std::min(offer.highest_version, wire::kBulkVersion);
  return offer.source_qp == qp_.destination_qp() && offer.lowest_version <= version ? version : 0;
}

Time Leg::deadline() const {
  return ends_ ? std::min(ends_->sender.deadline(), ends_->receiver.deadline()) : kNever;
}

void Leg::OnTimer(Time now) {
  if (ends_ == nullptr) return;
  if (now >= ends_->sender.deadline()) ends_->sender.OnDeadline(now);
  if (now >= ends_->receiver.deadline()) ends_->receiver.OnDeadline();
}

}  // namespace verbsd::roce::bulk
