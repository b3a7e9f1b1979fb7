#include "daemon/uverbs/attributes.h"

#include <algorithm>
#include <cstring>

namespace verbsd::daemon {
namespace {

// The ABI has two forms of an address vector, and libibverbs a third, with the same field names.
void CopyAddressVector(const auto& from, const auto& from_grh, auto& to, auto& to_grh) {
  std::memcpy(&to_grh.dgid, &from_grh.dgid, sizeof to_grh.dgid);
  to_grh.flow_label = from_grh.flow_label;
  to_grh.sgid_index = from_grh.sgid_index;
  to_grh.hop_limit = from_grh.hop_limit;
  to_grh.traffic_class = from_grh.traffic_class;
  to.dlid = from.dlid;
  to.sl = from.sl;
  to.src_path_bits = from.src_path_bits;
  to.static_rate = from.static_rate;
  to.is_global = from.is_global;
  to.port_num = from.port_num;
}

// Copies the QP attributes that are plain numbers.
void CopyNumbers(const auto& from, auto& to) {
  to.qkey = from.qkey;
  to.rq_psn = from.rq_psn;
  to.sq_psn = from.sq_psn;
  to.dest_qp_num = from.dest_qp_num;
  to.qp_access_flags = from.qp_access_flags;
  to.pkey_index = from.pkey_index;
  to.max_rd_atomic = from.max_rd_atomic;
  to.max_dest_rd_atomic = from.max_dest_rd_atomic;
  to.min_rnr_timer = from.min_rnr_timer;
  to.port_num = from.port_num;
  to.timeout = from.timeout;
  to.retry_cnt = from.retry_cnt;
  to.rnr_retry = from.rnr_retry;
}

// A value beyond an enum's range is undefined, so it becomes `invalid`, which is refused later.
template <typename Enum>
Enum Clamp(uint8_t value, unsigned invalid) {
  return static_cast<Enum>(std::min<unsigned>(value, invalid));
}

}  // namespace

ibv_ah_attr FromAbi(const ib_uverbs_ah_attr& address) {
  ibv_ah_attr out{};
  CopyAddressVector(address, address.grh, out, out.grh);
  return out;
}

ib_uverbs_ah_attr ToAbi(const ibv_ah_attr& address) {
  ib_uverbs_ah_attr out{};
  CopyAddressVector(address, address.grh, out, out.grh);
  return out;
}

ibv_qp_attr FromAbi(const ib_uverbs_modify_qp& command) {
  ibv_qp_attr out{.qp_state = Clamp<ibv_qp_state>(command.qp_state, IBV_QPS_UNKNOWN),
                  .cur_qp_state = Clamp<ibv_qp_state>(command.cur_qp_state, IBV_QPS_UNKNOWN),
                  .path_mtu = Clamp<ibv_mtu>(command.path_mtu, IBV_MTU_4096 + 1),
                  .path_mig_state = Clamp<ibv_mig_state>(command.path_mig_state, IBV_MIG_ARMED),
                  .en_sqd_async_notify = command.en_sqd_async_notify};
  CopyNumbers(command, out);
  CopyAddressVector(command.dest, command.dest, out.ah_attr, out.ah_attr.grh);
  return out;
}

ib_uverbs_qp_attr ToAbi(const ibv_qp_attr& attributes, unsigned mask) {
  ib_uverbs_qp_attr out{.qp_attr_mask = mask,
                        .qp_state = attributes.qp_state,
                        .path_mtu = attributes.path_mtu,
                        .ah_attr = ToAbi(attributes.ah_attr)};
  CopyNumbers(attributes, out);
  return out;
}

ib_uverbs_query_qp_resp ToAbi(const ibv_qp_attr& attributes) {
  ib_uverbs_query_qp_resp out{.max_send_wr = attributes.cap.max_send_wr,
                              .max_recv_wr = attributes.cap.max_recv_wr,
                              .max_send_sge = attributes.cap.max_send_sge,
                              .max_recv_sge = attributes.cap.max_recv_sge,
                              .max_inline_data = attributes.cap.max_inline_data,
                              .qp_state = static_cast<uint8_t>(attributes.qp_state),
                              .cur_qp_state = static_cast<uint8_t>(attributes.cur_qp_state),
                              .path_mtu = static_cast<uint8_t>(attributes.path_mtu),
                              .sq_draining = attributes.sq_draining};
  CopyNumbers(attributes, out);
  CopyAddressVector(attributes.ah_attr, attributes.ah_attr.grh, out.dest, out.dest);
  return out;
}

}  // namespace verbsd::daemon
