#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>

#include "protocol/failure.h"
#include "protocol/wire/identifiers.h"

// The QP state machine (IBTA 10.3.1) and the attributes of each transition (IBTA 11.2.5.2).
namespace verbsd::verbs {

[[noreturn]] void RefuseModification(wire::QpNumber qp, const auto&... why) {
  Refuse(EINVAL, "QP 0x", absl::Hex(ToInteger(qp)), ": ", why...);
}

// The refusal of a change whose mask lacks attributes that the transition needs.
class MissingAttributes : public std::system_error {
 public:
  explicit MissingAttributes(const std::string& reason)
      : std::system_error(EINVAL, std::generic_category(), reason), reason_(reason) {}
  const char* reason() const { return reason_.what(); }

 private:
  std::runtime_error reason_;  // Unlike a string, this is copied without throwing.
};

// Refuses a change that ibv_modify_qp does not allow.
void CheckModification(wire::QpNumber qp, ibv_qp_type type, ibv_qp_state state,
                       const ibv_qp_attr& changes, unsigned mask);

// Refuses an attribute whose value is out of range. `prefix` starts the error message.
void CheckRanges(wire::QpNumber qp, const ibv_qp_attr& changes, unsigned mask,
                 const std::string& prefix = "");

// Copies the attributes that `mask` names, except the state.
void ApplyModification(const ibv_qp_attr& changes, unsigned mask, ibv_qp_attr& attributes);

constexpr uint32_t MtuBytes(ibv_mtu mtu) { return 128U << mtu; }

}  // namespace verbsd::verbs
