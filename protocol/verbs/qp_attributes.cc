#include "protocol/verbs/qp_attributes.h"

#include <array>
#include <bit>
#include <optional>

#include <absl/strings/str_cat.h>

#include "protocol/verbs/limits.h"
#include "protocol/verbs/names.h"
#include "protocol/wire/bth.h"

namespace verbsd::verbs {
namespace {

struct Transition {
  ibv_qp_state from, to;
  unsigned required, optional;
};

constexpr unsigned kAlternatePath = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
constexpr unsigned kAtInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY;
constexpr unsigned kAtRtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr unsigned kRetries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
constexpr unsigned kAtRts = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | kRetries;
constexpr unsigned kWhileSending =
    IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY | IBV_QP_MIN_RNR_TIMER | kAlternatePath;
constexpr unsigned kWhileDrained = kAtInit | kRetries | kAlternatePath | IBV_QP_AV |
                                   IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC |
                                   IBV_QP_MIN_RNR_TIMER;

// The transitions of IBTA 11.2.5.2 for all QP types. AttributesOf masks them for one type.
constexpr std::array<Transition, 9> kTransitions{{
    {IBV_QPS_RESET, IBV_QPS_INIT, kAtInit, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, kAtInit},
    {IBV_QPS_INIT, IBV_QPS_RTR, kAtRtr, (kAtInit & ~IBV_QP_PORT) | IBV_QP_ALT_PATH},
    {IBV_QPS_RTR, IBV_QPS_RTS, kAtRts, kWhileSending},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, kWhileSending},
    {IBV_QPS_RTS, IBV_QPS_SQD, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY},
    {IBV_QPS_SQD, IBV_QPS_SQD, 0, kWhileDrained},
    {IBV_QPS_SQD, IBV_QPS_RTS, 0, kWhileSending},
    {IBV_QPS_SQE, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY},
}};

unsigned AttributesOf(ibv_qp_type type) {
  constexpr unsigned kAll = IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY | IBV_QP_PKEY_INDEX |
                            IBV_QP_PORT | IBV_QP_SQ_PSN;
  constexpr unsigned kConnected = kAll | kAlternatePath | IBV_QP_ACCESS_FLAGS | IBV_QP_AV |
                                  IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  if (type == IBV_QPT_UD) return kAll | IBV_QP_QKEY;
  if (type == IBV_QPT_UC) return kConnected;
  return kConnected | kAtRtr | kAtRts;
}

// An XRC QP is half of an RC QP. As on Linux, it accepts the other half's attributes too.
unsigned NeedlessFor(ibv_qp_type type) {
  if (type == IBV_QPT_XRC_SEND) return IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  if (type != IBV_QPT_XRC_RECV) return 0;
  return IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
}

// Departure from IBTA 10.3.1: RESET to ERR is accepted too. It is harmless, with nothing to flush.
std::optional<Transition> FindTransition(ibv_qp_state from, ibv_qp_state to) {
  if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return Transition{from, to, 0, 0};
  for (const Transition& transition : kTransitions) {
    if (transition.from == from && transition.to == to) return transition;
  }
  return std::nullopt;
}

std::string FirstAttributeName(unsigned mask) {
  // clang-format off
  static constexpr std::array kNames{
      "STATE", "CUR_STATE", "EN_SQD_ASYNC_NOTIFY", "ACCESS_FLAGS", "PKEY_INDEX", "PORT", "QKEY",
      "AV", "PATH_MTU", "TIMEOUT", "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_QP_RD_ATOMIC",
      "ALT_PATH", "MIN_RNR_TIMER", "SQ_PSN", "MAX_DEST_RD_ATOMIC", "PATH_MIG_STATE", "CAP",
      "DEST_QPN"};
  // clang-format on
  const auto bit = static_cast<size_t>(std::countr_zero(mask));
  return bit < kNames.size() ? absl::StrCat("IBV_QP_", kNames[bit])
                             : absl::StrCat("attribute bit ", bit);
}

std::string AttributeNames(unsigned mask) {
  const unsigned rest = mask & (mask - 1);
  return FirstAttributeName(mask) + (rest != 0 ? " | " + AttributeNames(rest) : "");
}

// Returns the mask of the attributes that are out of range, whether or not they are being set.
unsigned OutOfRange(const ibv_qp_attr& a) {
  const auto flag = [](bool bad, unsigned attribute) { return bad ? attribute : 0; };
  return flag(a.pkey_index != 0, IBV_QP_PKEY_INDEX) | flag(a.port_num != kPortNumber, IBV_QP_PORT) |
         flag(a.path_mtu < IBV_MTU_256 || a.path_mtu > IBV_MTU_4096, IBV_QP_PATH_MTU) |
         flag(a.timeout > 31, IBV_QP_TIMEOUT) | flag(a.retry_cnt > 7, IBV_QP_RETRY_CNT) |
         flag(a.rnr_retry > 7, IBV_QP_RNR_RETRY) |
         flag(a.min_rnr_timer > 31, IBV_QP_MIN_RNR_TIMER) |
         flag(a.max_rd_atomic > kMaxReadsAndAtomics, IBV_QP_MAX_QP_RD_ATOMIC) |
         flag(a.max_dest_rd_atomic > kMaxReadsAndAtomics, IBV_QP_MAX_DEST_RD_ATOMIC) |
         flag(a.dest_qp_num > wire::kQpNumberMask, IBV_QP_DEST_QPN) |
         flag(a.path_mig_state != IBV_MIG_MIGRATED, IBV_QP_PATH_MIG_STATE);
}

}  // namespace

void CheckRanges(wire::QpNumber qp, const ibv_qp_attr& changes, unsigned mask,
                 const std::string& prefix) {
  const unsigned bad = mask & OutOfRange(changes);
  if (bad != 0) RefuseModification(qp, prefix, FirstAttributeName(bad), " is out of range");
}

void CheckModification(wire::QpNumber qp, ibv_qp_type type, ibv_qp_state state,
                       const ibv_qp_attr& changes, unsigned mask) {
  const ibv_qp_state next = (mask & IBV_QP_STATE) ? changes.qp_state : state;
  const std::string name = absl::StrCat(StateName(state), " to ", StateName(next));
  const auto refuse = [&](const auto&... why) { RefuseModification(qp, name, why...); };

  const auto transition = FindTransition(state, next);
  if (!transition) refuse(" is not a transition of a QP");
  const unsigned required = transition->required & AttributesOf(type);
  const unsigned allowed = required | (transition->optional & AttributesOf(type)) | IBV_QP_STATE;
  if (const unsigned missing = required & ~NeedlessFor(type) & ~mask) {
    throw MissingAttributes(absl::StrCat("QP 0x", absl::Hex(ToInteger(qp)), ": ", name, " needs ",
                                         AttributeNames(missing)));
  }
  if (const unsigned extra = mask & ~allowed) refuse(" does not take ", FirstAttributeName(extra));
  CheckRanges(qp, changes, mask & ~NeedlessFor(type), name + ": ");
  if (mask & IBV_QP_ALT_PATH) refuse(": the device has no path migration");
  if ((mask & IBV_QP_CUR_STATE) && changes.cur_qp_state != state) {
    refuse(": IBV_QP_CUR_STATE is not the QP's state");
  }
}

void ApplyModification(const ibv_qp_attr& changes, unsigned mask, ibv_qp_attr& attributes) {
  const auto copy = [&](unsigned attribute, auto field) {
    if (mask & attribute) attributes.*field = changes.*field;
  };
  copy(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  copy(IBV_QP_PORT, &ibv_qp_attr::port_num);
  copy(IBV_QP_QKEY, &ibv_qp_attr::qkey);
  copy(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  copy(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  copy(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  copy(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  copy(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  copy(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  copy(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  copy(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  copy(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  // Programs pass 32 random bits as a PSN, and Linux lets them.
  if (mask & IBV_QP_RQ_PSN) attributes.rq_psn = changes.rq_psn & wire::kPsnMask;
  if (mask & IBV_QP_SQ_PSN) attributes.sq_psn = changes.sq_psn & wire::kPsnMask;
}

}  // namespace verbsd::verbs
