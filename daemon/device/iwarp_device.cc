#include "daemon/device/iwarp_device.h"

#include "datapath/stream/iwarp_qp.h"

namespace verbsd::daemon {
namespace {

Device::Capabilities IwarpCapabilities(bool extensions) {
  constexpr uint32_t kRdmap = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_INV |
                              1 << IBV_WR_RDMA_WRITE | 1 << IBV_WR_RDMA_READ |
                              1 << IBV_WR_LOCAL_INV | 1 << IBV_WR_BIND_MW;
  constexpr uint32_t kRfc7306 = 1 << IBV_WR_ATOMIC_CMP_AND_SWP | 1 << IBV_WR_ATOMIC_FETCH_AND_ADD |
                                1 << IBV_WR_RDMA_WRITE_WITH_IMM;
  return {.node_type = IBV_NODE_RNIC,
          .protocol = "iw",
          .gid_type = "IB/RoCE v1",
          .rc_opcodes = extensions ? kRdmap | kRfc7306 : kRdmap};
}

}  // namespace

IwarpDevice::IwarpDevice(Spec spec, const config::IwarpSettings& settings)
    : Device(std::move(spec), IwarpCapabilities(settings.extensions)),
      options_{.mpa_revision = static_cast<uint8_t>(settings.mpa_revision),
               .crc = settings.crc,
               .markers = settings.markers,
               .peer_to_peer = settings.peer_to_peer,
               .extensions = settings.extensions,
               .receive_wait = settings.receive_wait,
               .timeout = settings.timeout},
      uses_port_mapper_(settings.port_mapper && reaches_other_hosts()),
      orphans_(workers(), [](const Pause& pause) {
        return std::make_unique<datapath::OrphanedStreams>(pause->loop);
      }) {
  if (link_kind() != config::LinkKind::kDpdk) return;
  own_tcp_ = std::make_unique<OwnTcp>(interface(), settings.timeout,
                                      [this](const Pause& pause) { return On(pause); });
  interface().UseLink(link_kind());
}

std::unique_ptr<datapath::Qp> IwarpDevice::CreateQp(const Pause& pause, datapath::Context& context,
                                                    const datapath::Qp::Spec& spec) {
  return std::make_unique<datapath::IwarpQp>(context, spec, *pause->scratch, pause->sockets,
                                             orphans_.Get(pause));
}

}  // namespace verbsd::daemon
