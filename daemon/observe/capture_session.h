#pragma once

#include <span>

#include "daemon/control/session.h"
#include "datapath/worker/pause.h"

namespace verbsd::daemon {

// One run of `verbsctl capture` or `verbsctl debug`. It only sets the rings up: verbsctl reads them
// itself.
class CaptureSession final : public Session {
 public:
  // Serves Topic::kCapture.
  CaptureSession(datapath::Workers& workers, const Peer& peer, Exchange& exchange);
  CaptureSession(const CaptureSession&) = delete;
  CaptureSession& operator=(const CaptureSession&) = delete;
  ~CaptureSession() override;

  void Handle(Exchange&) override { Refuse(EINVAL, "a capture takes no requests"); }
  void AddTo(Census& census) const override { census["taps"] += 1; }

 private:
  datapath::Workers& workers_;
  Charge charge_;
  Mapping mapping_;
  std::span<datapath::CaptureRing> rings_;
};

}  // namespace verbsd::daemon
