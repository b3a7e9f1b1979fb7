#include "daemon/observe/report.h"
#include "datapath/os/shared_file.h"

namespace verbsd::daemon {
namespace {

using datapath::CaptureRing;
using datapath::Worker;

// One run of `verbsctl capture` or `verbsctl debug`.
class CaptureSession final : public Session {
 public:
  CaptureSession(datapath::Workers& workers, const Client& client, Exchange& exchange)
      : workers_(workers),
        charge_(client.ChargeFor(Resource::kCaptures)),
        memory_(
            client.ChargeFor(Resource::kObjectMemory, std::ssize(workers) * sizeof(CaptureRing))),
        file_("verbsd-capture", memory_.amount(), "creating a capture"),
        mapping_(MapForClient(file_.fd(), file_.size())) {
    auto filter = exchange.Read<datapath::CaptureFilter>();
    if (!client.is_operator()) filter.uid = client.uid;

    rings_ = {reinterpret_cast<CaptureRing*>(mapping_.bytes().data()), workers.size()};
    exchange.borrowed_fds.push_back(file_.fd());

    for (Worker& worker : workers_) {
      const datapath::Pause pause(worker);
      pause->capture.Add(rings_[worker.index()], filter);
    }
  }

  ~CaptureSession() override {
    for (Worker& worker : workers_) {
      const datapath::Pause pause(worker);
      pause->capture.Remove(rings_[worker.index()]);
    }
  }

  void Handle(Exchange&) override { Refuse(EINVAL, "a capture takes no requests"); }
  void CountObjects(ObjectCounts& counts) const override { counts["taps"] += 1; }
  void OnDaemonStopping() override { file_.LeaveToClient(); }

 private:
  datapath::Workers& workers_;
  Charge charge_, memory_;
  SharedFile file_;
  Mapping mapping_;
  std::span<CaptureRing> rings_;
};

}  // namespace

std::unique_ptr<Session> StartCapture(datapath::Workers& workers, const Client& client,
                                      Exchange& exchange) {
  return std::make_unique<CaptureSession>(workers, client, exchange);
}

}  // namespace verbsd::daemon
