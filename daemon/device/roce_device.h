#pragma once

#include "daemon/device/device.h"
#include "daemon/device/xrc_domains.h"
#include "datapath/roce/roce_port.h"

namespace verbsd::daemon {

// A RoCEv2 device. It sends its packets on its interface's link.
class RoceDevice final : public Device {
 public:
  using MadHandler = std::function<void(const datapath::ReceivedMad&)>;

  RoceDevice(Spec spec, const config::RoceSettings& settings);
  ~RoceDevice() override;

  bool is_up() const override { return interface().state().up; }
  std::unique_ptr<datapath::Qp> CreateQp(const Pause& pause, datapath::Context& context,
                                         const datapath::Qp::Spec& spec) override;
  XrcDomains* xrc_domains() override { return &xrc_domains_; }
  wire::Flow ResolvePath(const ibv_ah_attr& address) override;
  bool Reports(const CounterInfo& counter) const override { return counter.on_roce; }

  NextHops::Status NextHopStatus(const AddressPair& ends) const override;

  // The connection manager sends and receives on QP 1 through these.
  void SendMad(const wire::Flow& flow, const wire::Mad& mad);
  void SetMadHandler(MadHandler handler) { mad_handler_ = std::move(handler); }

 private:
  void OrderAfterData(const wire::Mad& mad);

  MadHandler mad_handler_;
  ProbePort probe_port_;
  roce::PeerTable peers_;
  MessageQueue<datapath::ReceivedMad> mads_;
  datapath::PerWorker<datapath::RocePort> ports_;
  XrcDomains xrc_domains_{workers(), ports_};
};

}  // namespace verbsd::daemon
