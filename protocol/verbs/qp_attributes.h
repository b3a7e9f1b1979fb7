#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <string_view>

// The QP state machine and the attributes that each transition takes (IBTA 10.3 and 11.2.5.2).
namespace verbsd::verbs {

// Why ibv_modify_qp must refuse this change. Empty if it is allowed.
std::string CheckModification(ibv_qp_type type, ibv_qp_state state, const ibv_qp_attr& changes,
                              unsigned mask);

// The same, for the values alone.
std::string CheckRanges(const ibv_qp_attr& changes, unsigned mask);

// Copies the attributes that `mask` names, except the state.
void ApplyModification(const ibv_qp_attr& changes, unsigned mask, ibv_qp_attr& attributes);

constexpr uint32_t MtuBytes(ibv_mtu mtu) { return 128U << mtu; }

}  // namespace verbsd::verbs
