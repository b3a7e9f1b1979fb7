#pragma once

#include <rdma/rdma_user_cm.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#include "verbs_shim/core/support.h"

namespace verbsd::shim {

// A command as librdmacm wrote it.
struct CmCommand {
  rdma_ucm_cmd_hdr header() const { return Load<rdma_ucm_cmd_hdr>(bytes); }
  uint32_t code() const { return header().cmd; }
  // Checks the length against the header, which rejects a stray write that was meant for a file.
  bool is_well_formed() const { return bytes.size() >= sizeof(rdma_ucm_cmd_hdr) + header().in; }

  template <typename T>
  T body(size_t offset = 0) const {
    return Load<T>(bytes, sizeof(rdma_ucm_cmd_hdr) + offset);
  }

  // The response's address comes first in every command but CREATE_ID.
  void Respond(std::span<const uint8_t> response) const {
    if (response.empty()) return;
    const size_t at =
        code() == RDMA_USER_CM_CMD_CREATE_ID ? offsetof(rdma_ucm_create_id, response) : 0;
    std::memcpy(reinterpret_cast<void*>(body<uint64_t>(at)), response.data(),
                std::min<size_t>(response.size(), header().out));
  }

  std::span<const uint8_t> bytes;
};

}  // namespace verbsd::shim
