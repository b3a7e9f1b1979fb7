#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

// Commands that Linux lacks, or has only as ioctls. They have the form of its legacy uverbs
// commands, in which the body starts with the address of the response, if there is one.
namespace verbsd::abi {

// Allocates a PD that is interchangeable with another. The response is ib_uverbs_alloc_pd_resp.
struct AllocParentDomain {
  static constexpr uint32_t kCode = 0x100;

  uint64_t response;
  uint64_t thread_domain;  // Its address, or zero. Only the shim uses it.
  uint32_t pd_handle;
  uint32_t reserved;
};

// Checks a range of an on-demand MR, for ibv_advise_mr. The response is its address, as a uint64_t.
struct LocateRange {
  static constexpr uint32_t kCode = 0x101;

  uint64_t response;
  ibv_sge range;
  uint32_t pd_handle;
  uint32_t access;  // ibv_access_flags
};

// Has a CQ record the time of each completion.
struct EnableTimestamps {
  static constexpr uint32_t kCode = 0x102;

  uint32_t cq_handle;
};

}  // namespace verbsd::abi
