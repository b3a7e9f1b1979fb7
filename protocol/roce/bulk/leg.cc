#include "protocol/roce/bulk/leg.h"

namespace verbsd::roce::bulk {
namespace {

// An offer can be lost, and a standard peer never answers. Each wait is four times the last.
constexpr Duration kFirstOfferWait = std::chrono::milliseconds(2);
constexpr uint8_t kMaxOffers = 6;

}  // namespace

// The leg's opcodes have no form with an XRCETH.
void Leg::Connect() {
  pool_ = qp_.type() == IBV_QPT_RC ? qp_.port().BulkPoolFor(qp_.flow().destination) : nullptr;
  next_offer_ = {};
  offers_ = 0;
}

void Leg::Close() {
  ends_.reset();
  pool_ = nullptr;
}

void Leg::Offer(Time now) {
  if (pool_ == nullptr || offers_ == kMaxOffers || now < next_offer_) return;
  next_offer_ = now + kFirstOfferWait * (1 << 2 * offers_++);
  const wire::BulkOffer offer{.destination_qp = qp_.destination_qp(), .source_qp = qp_.number()};
  wire::Flow flow = qp_.flow();
  flow.traffic_class = wire::WithEcn(flow.traffic_class, wire::Ecn::kNotEct);
  qp_.port().SendMad(flow, offer.ToMad());
  qp_.Count(PortCounter::kBulkOffers);
}

Drop Leg::Admit(const wire::Packet& packet) {
  if (pool_ == nullptr || !IsAcceptable(packet)) return PortCounter::kDropBulkRefused;
  if (ends_ == nullptr) {
    ends_ = std::make_unique<Ends>(qp_, *pool_);
    qp_.Count(PortCounter::kBulkLegs);
  }
  return {};
}

bool Leg::IsAcceptable(const wire::Packet& packet) const {
  if (packet.opcode == wire::Opcode::kBulkStatus) return packet.seth.version == wire::kBulkVersion;
  if (packet.opcode != wire::Opcode::kBulkOffer) return true;
  Bytes payload = packet.payload;
  const auto offer = Take<wire::BulkOffer>(payload);
  return offer.source_qp == qp_.destination_qp() && offer.lowest_version <= wire::kBulkVersion &&
         wire::kBulkVersion <= offer.highest_version;
}

void Leg::OnTimer(Time now) {
  if (now >= deadline()) ends_->receiver.OnDeadline();
}

}  // namespace verbsd::roce::bulk
