#include "daemon/cm/abandoned_handshakes.h"

namespace verbsd::daemon {

// No limit counts these descriptors, so the oldest is closed to make room.
void AbandonedHandshakes::Adopt(std::unique_ptr<Handshake> handshake) {
  constexpr size_t kMaxAwaiting = 32;
  if (!handshake->has_stream()) return;
  if (!handshake->awaits_reply()) return Close(*handshake);
  if (awaiting_reply_.size() == kMaxAwaiting) awaiting_reply_.pop_front();
  const auto entry = awaiting_reply_.insert(awaiting_reply_.end(), std::move(handshake));
  (*entry)->Redirect([this, entry] {
    Close(**entry);
    awaiting_reply_.erase(entry);
  });
}

void AbandonedHandshakes::Close(Handshake& handshake) {
  if (handshake.startup().state() != iwarp::Startup::State::kAccepted) return;
  const Time now = Now();
  auto closer = std::make_unique<iwarp::Closer>(now, handshake.TakeStream(), *scratch_, unreported_,
                                                handshake.startup().Negotiated());
  if (closer->Run(now)) orphans_.Adopt(std::move(closer));
}

}  // namespace verbsd::daemon
