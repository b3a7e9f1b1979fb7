#pragma once

#include "daemon/device/device.h"
#include "daemon/net/own_tcp.h"
#include "datapath/stream/orphaned_streams.h"
#include "protocol/iwarp/startup.h"

namespace verbsd::daemon {

// An iWARP device. Its connections use the kernel's TCP, or our own where DPDK owns the NIC.
class IwarpDevice final : public Device {
 public:
  IwarpDevice(Spec spec, const config::IwarpSettings& settings);

  bool is_up() const override {
    return own_tcp_ ? interface().state().up : interface().netdev_is_up();
  }
  std::unique_ptr<datapath::Qp> CreateQp(const Pause& pause, datapath::Context& context,
                                         const datapath::Qp::Spec& spec) override;
  // TCP finds its own path, so ibv_modify_qp ignores an address vector.
  wire::Flow ResolvePath(const ibv_ah_attr& /*address*/) override { return {}; }
  bool Reports(const CounterInfo& counter) const override { return counter.on_iwarp; }

  const iwarp::Options& options() const { return options_; }
  bool uses_port_mapper() const { return uses_port_mapper_; }
  // Returns null if the device uses the kernel's TCP alone.
  OwnTcp* own_tcp() const { return own_tcp_.get(); }

 private:
  iwarp::Options options_;
  bool uses_port_mapper_;
  std::unique_ptr<OwnTcp> own_tcp_;
  datapath::PerWorker<datapath::OrphanedStreams> orphans_;  // Their streams may be of `own_tcp_`.
};

}  // namespace verbsd::daemon
