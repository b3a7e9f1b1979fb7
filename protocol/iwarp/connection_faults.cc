#include "protocol/iwarp/connection.h"

// How a stream meets the faults that are injected into its QP.
namespace verbsd::iwarp {

[[gnu::noinline]] void Connection::AdvanceFaults(Time now) {
  verbs::FaultInjector* injector = qp_.faults();
  if (injector == nullptr) {
    writer_.UseTransit(nullptr);
    return faults_.reset();
  }
  if (!faults_) {
    faults_ = std::make_unique<Faults>(
        Faults{{*injector, verbs::Direction::kOut}, {*injector, verbs::Direction::kIn}, now});
    writer_.UseTransit(&faults_->outgoing);
  }
  faults_->outgoing.Advance(now);
  faults_->incoming.Advance(now);
  const Duration silence = std::max(faults_->outgoing.silence(), faults_->incoming.silence());
  if (phase_ == Phase::kOpen && silence >= options_.timeout) {
    FailConnection({"injected faults have kept the stream from moving", Cause::kInjected}, true);
  }
}

void Connection::HurryDelayed() {
  if (!faults_) return;
  faults_->outgoing.Hurry();
  faults_->incoming.Hurry();
}

[[gnu::noinline]] wire::Fpdu Connection::PeekThroughFaults() {
  wire::Fpdu fpdu = reader_.Peek();
  const bool is_new =
      fpdu.status == wire::Fpdu::Status::kGood && reader_.position() >= faults_->examined_end;
  if (const auto segment = is_new ? wire::ParseSegment(fpdu.ulpdu) : std::nullopt) {
    faults_->examined_end = reader_.position() + fpdu.size;
    if (faults_->incoming.Add(faults_->read_at, segment->opcode, fpdu.size)) {
      reader_.Corrupt(fpdu);
      fpdu = reader_.Peek();
    }
  }
  return faults_->incoming.is_blocked() ? wire::Fpdu{} : fpdu;
}

}  // namespace verbsd::iwarp
