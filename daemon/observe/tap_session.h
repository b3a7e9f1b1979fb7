#pragma once

#include <span>

#include "daemon/control/session.h"
#include "datapath/worker/pause.h"

namespace verbsd::daemon {

// One run of `verbsctl capture` or `verbsctl debug`. It only sets the rings up: verbsctl reads them
// itself.
class TapSession final : public Session {
 public:
  // Serves Topic::kTap.
  TapSession(datapath::Workers& workers, const Peer& peer, Exchange& exchange);
  TapSession(const TapSession&) = delete;
  TapSession& operator=(const TapSession&) = delete;
  ~TapSession() override;

  void Handle(Exchange&) override { Refuse(EINVAL, "a tap takes no requests"); }
  void AddTo(Census& census) const override { census["taps"] += 1; }

 private:
  datapath::Workers& workers_;
  Charge charge_;
  Mapping mapping_;
  std::span<datapath::TapRing> rings_;
};

}  // namespace verbsd::daemon
