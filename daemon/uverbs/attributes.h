#pragma once

#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>

// These convert between libibverbs' structures and those of the kernel's uverbs ABI.
namespace verbsd::daemon {

ibv_ah_attr FromAbi(const ib_uverbs_ah_attr& address);
ib_uverbs_ah_attr ToAbi(const ibv_ah_attr& address);

ibv_qp_attr FromAbi(const ib_uverbs_modify_qp& command);
ib_uverbs_query_qp_resp ToAbi(const ibv_qp_attr& attributes);
ib_uverbs_qp_attr ToAbi(const ibv_qp_attr& attributes, unsigned mask);

}  // namespace verbsd::daemon
