#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "verbs_shim/core/files.h"
#include "verbs_shim/core/support.h"

// The verbs of XRC, all of which the rxe provider lacks.
namespace verbsd::shim {

struct Xrcd : ibv_xrcd, NoThrowNew {
  Xrcd() = default;
  Xrcd(Xrcd&&) = delete;
  ~Xrcd() { file.Close(); }

  uint32_t handle = 0;
  PrivateFd file;  // It keeps the inode's number, which names the domain, from being reused.
};

// Serves ibv_create_qp_ex for the two types of XRC QP.
ibv_qp* CreateXrcQp(ibv_context* context, ibv_qp_init_attr_ex* attributes,
                    decltype(verbs_context::create_qp_ex) provider_create);

void InstallXrcOps(verbs_context& context);

}  // namespace verbsd::shim
