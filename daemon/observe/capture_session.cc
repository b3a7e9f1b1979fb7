#include "daemon/observe/report.h"

namespace verbsd::daemon {
namespace {

using datapath::CaptureRing;
using datapath::Worker;

// One run of `verbsctl capture` or `verbsctl debug`.
class CaptureSession final : public Session {
 public:
  CaptureSession(datapath::Workers& workers, const Client& client, Exchange& exchange)
      : workers_(workers), charge_(client.ChargeFor(Resource::kCaptures)) {
    auto filter = exchange.Read<datapath::CaptureFilter>();
    if (!client.is_operator()) filter.uid = client.uid;

    const size_t size = workers.size() * sizeof(CaptureRing);
    UniqueFd file = MakeSealedFile("verbsd-capture", size, "creating a capture");
    mapping_ = Mapping(file.get(), size);
    rings_ = {reinterpret_cast<CaptureRing*>(mapping_.bytes().data()), workers.size()};
    exchange.owned_fds.push_back(std::move(file));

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

 private:
  datapath::Workers& workers_;
  Charge charge_;
  Mapping mapping_;
  std::span<CaptureRing> rings_;
};

}  // namespace

std::unique_ptr<Session> StartCapture(datapath::Workers& workers, const Client& client,
                                      Exchange& exchange) {
  return std::make_unique<CaptureSession>(workers, client, exchange);
}

}  // namespace verbsd::daemon
