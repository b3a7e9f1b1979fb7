
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "daemon/uverbs/session.h"

namespace verbsd::daemon {
namespace {

// Returns verbsd's version, in the form that the provider prints as the firmware version.
uint64_t PackedVersion() {
  uint64_t packed = 0;
  for (const absl::string_view part : absl::StrSplit(VERBSD_VERSION, '.')) {
    uint32_t number = 0;
    packed = packed << 16 | (absl::SimpleAtoi(part, &number) ? number : 0);
  }
  return packed;
}

ib_uverbs_query_device_resp Attributes(const Device& device, const Quotas& quotas) {
  using namespace verbs;
  // Each limit is the device's own, or one user's quota if that is lower.
  const auto most = [&](Resource resource, uint64_t of_device) {
    return static_cast<uint32_t>(std::min(of_device, quotas.Most(resource)));
  };
  const auto with_ud = [&](uint32_t limit) { return device.capabilities().has_ud() ? limit : 0; };
  return {.fw_ver = PackedVersion(),
          .node_guid = std::bit_cast<uint64_t>(device.guid()),
          .sys_image_guid = std::bit_cast<uint64_t>(device.guid()),
          .max_mr_size = UINT64_MAX,
          .page_size_cap = 0xfffff000,
          .vendor_id = 0xffffff,  // rxe's, which is no NIC vendor's.
          // perftest sends inline only on a part whose number it knows, whatever the vendor. It
          // has no quirk for this one.
          .vendor_part_id = 1824,
          .max_qp = most(Resource::kQps, kMaxQps),
          .max_qp_wr = kMaxQueueDepth,
          .device_cap_flags = static_cast<uint32_t>(device.capability_flags()),
          .max_sge = kMaxSge,
          .max_sge_rd = kMaxSge,
          .max_cq = most(Resource::kCqs, kMaxCqs),
          .max_cqe = kMaxCqe,
          .max_mr = most(Resource::kMrs, kMaxMrs),
          .max_pd = most(Resource::kPds, kMaxPds),
          .max_qp_rd_atom = kMaxReadsAndAtomics,
          .max_res_rd_atom = kMaxReadsAndAtomics * kMaxQps,
          .max_qp_init_rd_atom = kMaxReadsAndAtomics,
          .atomic_cap = device.capabilities().has_atomics() ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
          .max_mw = most(Resource::kMws, kMaxMws),
          .max_mcast_grp = with_ud(most(Resource::kMemberships, kMaxMulticastGroups)),
          .max_mcast_qp_attach = with_ud(most(Resource::kMemberships, kMaxQpsPerGroup)),
          .max_total_mcast_qp_attach = with_ud(
              most(Resource::kMemberships, uint64_t{kMaxMulticastGroups} * kMaxQpsPerGroup)),
          .max_ah = with_ud(most(Resource::kAhs, kMaxAhs)),
          .max_srq = most(Resource::kSrqs, kMaxSrqs),
          .max_srq_wr = kMaxQueueDepth,
          .max_srq_sge = kMaxSge,
          .max_pkeys = 1,
          .local_ca_ack_delay = kAckDelay,
          .phys_port_cnt = 1};
}

}  // namespace

void VerbsSession::GetContext(Exchange& exchange) {
  UniqueFd events = context_.Get(Pause(worker_)).async_events().TakeReadEnd();
  if (!events) Refuse(EINVAL, "the context is already open");
  exchange.owned_fds.push_back(std::move(events));
  exchange.Respond(ib_uverbs_get_context_resp{.num_comp_vectors = 1});
}

void VerbsSession::QueryDevice(Exchange& exchange) {
  exchange.Respond(Attributes(device_, *client_.quotas));
}

void VerbsSession::QueryDeviceEx(Exchange& exchange) {
  if (exchange.Read<ib_uverbs_ex_query_device>().comp_mask != 0) {
    Refuse(EINVAL, "unknown comp_mask");
  }
  // No MR pins its pages, so every operation supports on-demand paging.
  constexpr uint32_t kUd = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
  constexpr uint32_t kUc = kUd | IBV_ODP_SUPPORT_WRITE;
  const Device::Capabilities& caps = device_.capabilities();
  constexpr uint32_t kFlush = 1 << 6, kAtomicWrite = 1 << 7;  // Debian 12's headers lack these.
  const uint32_t rc = kUc | IBV_ODP_SUPPORT_READ |
                      (caps.has_atomics() ? IBV_ODP_SUPPORT_ATOMIC : 0) |
                      (abi::HasOpcode(caps.rc_opcodes, abi::kOpcodeFlush) ? kFlush : 0) |
                      (abi::HasOpcode(caps.rc_opcodes, IBV_WR_ATOMIC_WRITE) ? kAtomicWrite : 0);
  RespondExtended(exchange,
                  ib_uverbs_ex_query_device_resp{
                      .base = Attributes(device_, *client_.quotas),
                      .odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                                   {rc, caps.uc_opcodes ? kUc : 0, caps.ud_opcodes ? kUd : 0}},
                      .timestamp_mask = UINT64_MAX,
                      .hca_core_clock = abi::kDeviceClockKhz,
                      .device_cap_flags_ex = device_.capability_flags(),
                      .cq_moderation_caps = {UINT16_MAX, UINT16_MAX},
                      .xrc_odp_caps = caps.xrc_opcodes ? rc & ~(kFlush | kAtomicWrite) : 0});
}

void VerbsSession::QueryPort(Exchange& exchange) {
  if (exchange.Read<ib_uverbs_query_port>().port_num != verbs::kPortNumber) {
    Refuse(EINVAL, "the device has only port 1");
  }
  const PortCounters counters = device_.ReadCounters().port;
  exchange.Respond(ib_uverbs_query_port_resp{
      .port_cap_flags = Device::kPortCapabilityFlags,
      .max_msg_sz = verbs::kMaxMessageSize,
      .bad_pkey_cntr = static_cast<uint32_t>(counters[PortCounter::kDropBadPkey]),
      .qkey_viol_cntr = static_cast<uint32_t>(counters[PortCounter::kDropBadQkey]),
      .gid_tbl_len = verbs::kGidTableSize,
      .pkey_tbl_len = 1,
      .state = port_is_faulted_ ? uint8_t{IBV_PORT_DOWN} : device_.port_state(),
      .max_mtu = IBV_MTU_4096,
      .active_mtu = static_cast<uint8_t>(device_.active_mtu()),
      .max_vl_num = 1,
      .active_width = device_.rate().width,
      .active_speed = device_.rate().speed,
      .phys_state = port_is_faulted_ ? Device::kPortDisabled : device_.physical_state(),
      .link_layer = IBV_LINK_LAYER_ETHERNET,
      .flags = device_.capabilities().port_flags});
}

}  // namespace verbsd::daemon
