#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <span>
#include <string>

#include <absl/strings/str_cat.h>

// The names of libibverbs constants, without their prefixes.
namespace verbsd::verbs {

inline std::string NameIn(std::span<const char* const> names, size_t value) {
  return value < names.size() ? names[value] : absl::StrCat(value);
}

inline std::string TypeName(ibv_qp_type type) {
  if (type == IBV_QPT_XRC_SEND) return "XRC_INI";
  if (type == IBV_QPT_XRC_RECV) return "XRC_TGT";
  return NameIn(std::array{"RC", "UC", "UD"}, type - IBV_QPT_RC);
}

inline std::string StateName(ibv_qp_state state) {
  return NameIn(std::array{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}, state);
}

inline std::string BareStatusName(ibv_wc_status status) {
  static constexpr std::array kNames{
      "SUCCESS",        "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR",   "LOC_PROT_ERR",
      "WR_FLUSH_ERR",   "MW_BIND_ERR", "BAD_RESP_ERR",  "LOC_ACCESS_ERR",   "REM_INV_REQ_ERR",
      "REM_ACCESS_ERR", "REM_OP_ERR",  "RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR"};
  return status < kNames.size() ? kNames[status] : "GENERAL_ERR";
}

// The name includes the number, which is all that most programs print.
inline std::string StatusName(ibv_wc_status status) {
  return absl::StrCat(BareStatusName(status), " (status ", status, ")");
}

inline std::string OpcodeName(ibv_wc_opcode opcode) {
  if (opcode & IBV_WC_RECV) return opcode == IBV_WC_RECV ? "RECV" : "RECV_RDMA_WITH_IMM";
  return NameIn(std::array{"SEND", "RDMA_WRITE", "RDMA_READ", "COMP_SWAP", "FETCH_ADD", "BIND_MW",
                           "LOCAL_INV", "TSO", "FLUSH", "ATOMIC_WRITE"},
                opcode);
}

// Only the events that a QP can raise have names.
inline std::string EventName(ibv_event_type event) {
  if (event == IBV_EVENT_QP_LAST_WQE_REACHED) return "QP_LAST_WQE_REACHED";
  return NameIn(
      std::array{"CQ_ERR", "QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "COMM_EST", "SQ_DRAINED"},
      event);
}

}  // namespace verbsd::verbs
