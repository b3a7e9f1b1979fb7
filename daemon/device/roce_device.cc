#include "daemon/device/roce_device.h"

#include "datapath/roce/roce_qp.h"
#include "protocol/failure.h"

namespace verbsd::daemon {
namespace {

Device::Capabilities RoceCapabilities() {
  // Older headers do not name these bits of device_cap_flags_ex and of the port's flags.
  constexpr uint64_t kFlushGlobal = uint64_t{1} << 38, kAtomicWrite = uint64_t{1} << 40;
  constexpr uint8_t kGrhRequired = 1;
  constexpr uint32_t kUd = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM;
  constexpr uint32_t kUc = kUd | 1 << IBV_WR_RDMA_WRITE | 1 << IBV_WR_RDMA_WRITE_WITH_IMM |
                           1 << IBV_WR_LOCAL_INV | 1 << IBV_WR_BIND_MW;
  constexpr uint32_t kXrc = kUc | 1 << IBV_WR_RDMA_READ | 1 << IBV_WR_SEND_WITH_INV |
                            1 << IBV_WR_ATOMIC_CMP_AND_SWP | 1 << IBV_WR_ATOMIC_FETCH_AND_ADD;
  return {.node_type = IBV_NODE_CA,
          .protocol = "roce",
          .gid_type = "RoCE v2",
          .device_flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_RC_RNR_NAK_GEN |
                          IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_XRC |
                          kFlushGlobal | kAtomicWrite,
          .port_flags = kGrhRequired,
          .rc_opcodes = kXrc | 1 << IBV_WR_ATOMIC_WRITE | 1 << abi::kOpcodeFlush,
          .uc_opcodes = kUc,
          .ud_opcodes = kUd,
          .xrc_opcodes = kXrc};
}

}  // namespace

RoceDevice::RoceDevice(Spec spec, const config::RoceSettings& settings)
    : Device(std::move(spec), RoceCapabilities()),
      probe_port_{std::bind_front(&RoceDevice::SendMad, this),
                  link_kind() == config::LinkKind::kSocket},
      peers_(workers().size()),
      mads_(interface().host().loop,
            [this](const datapath::ReceivedMad& received) {
              if (peers_.ConsumeProbeReply(received.flow.source, received.mad) ||
                  probe_port_.ConsumeReply(received.flow.source, received.mad)) {
                return;
              }
              OrderAfterData(received.mad);
              if (mad_handler_) mad_handler_(received);
            }),
      ports_(workers(), [&](const Pause& pause) {
        const datapath::RocePort::Options options{settings.ecn, settings.bulk_leg};
        return std::make_unique<datapath::RocePort>(pause->roce, On(pause), options, peers_, mads_);
      }) {
  investigator().UseRoce(probe_port_);
  interface().UseLink(link_kind());
}

// An iWARP device on the same interface needs the link only if DPDK owns the NIC.
RoceDevice::~RoceDevice() {
  if (link_kind() != config::LinkKind::kDpdk) interface().ReleaseLink();
}

std::unique_ptr<datapath::Qp> RoceDevice::CreateQp(const Pause& pause, datapath::Context& context,
                                                   const datapath::Qp::Spec& spec) {
  return std::make_unique<datapath::RoceQp>(context, spec, ports_.Get(pause));
}

wire::Flow RoceDevice::ResolvePath(const ibv_ah_attr& address) {
  if (address.port_num != verbs::kPortNumber) Refuse(EINVAL, "the device has only port 1");
  if (!address.is_global) {
    Refuse(EINVAL,
           "RoCE needs a global route, and the address has none: give the program a GID "
           "index, as with `ibv_rc_pingpong -g 1` or perftest's `-x 1`");
  }
  const abi::AddressVector vector = abi::AddressVector::From(address.grh);
  const wire::IpAddress destination{vector.destination_gid};
  const std::optional<wire::Flow> flow = interface().state().FlowTo(vector);
  if (destination.is_unspecified()) Refuse(EINVAL, "the destination GID is zero");
  if (!flow) {
    Refuse(EINVAL, "GID ", address.grh.sgid_index, " is unused, or not of the same IP version as ",
           destination.ToString(), ": `ibv_devinfo -v` lists the GIDs");
  }
  Reach(AddressPair::Of(*flow));
  return *flow;
}

NextHops::Status RoceDevice::NextHopStatus(const AddressPair& ends) const {
  using enum NextHops::Status;
  const wire::IpAddress& destination = ends.destination;
  if (!interface().has_neighbours() || destination.is_multicast() ||
      wire::ImpliedMac(destination)) {
    return kResolved;
  }
  // IsLocal pauses a worker, so it comes last.
  const NextHops::Status status = interface().next_hops().StatusOf(ends);
  return status == kFailed && IsLocal(destination) ? kResolved : status;
}

void RoceDevice::SendMad(const wire::Flow& flow, const wire::Mad& mad) {
  OrderAfterData(mad);
  const Pause pause(workers()[0]);
  ports_.Get(pause).SendMad(flow, mad);
}

// Keeps a DREQ from overtaking a QP's last packets. With one worker all packets share each queue,
// and the pause only waits for the burst to end. With more, the second round delivers what the
// first has passed from one worker to another.
void RoceDevice::OrderAfterData(const wire::Mad& mad) {
  if (mad.attribute() != wire::CmAttribute::kDreq) return;
  for (int round = 0; round < 2; ++round) {
    for (datapath::Worker& worker : workers()) {
      const Pause pause(worker);
      if (workers().size() == 1) return;
      pause->DrainQueues();
    }
  }
}

}  // namespace verbsd::daemon
