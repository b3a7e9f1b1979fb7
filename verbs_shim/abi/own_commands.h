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

// Linux's command has only the descriptor, which is -1 for a domain that is not shared. The
// response is the domain's handle.
struct OpenXrcd {
  static constexpr uint32_t kCode = 0x110;

  uint64_t response;
  uint64_t filesystem;
  uint64_t inode;
  int32_t fd;
  int32_t oflags;
};

// Puts a new SRQ in an XRC domain. The response is its number, as a uint32_t.
struct MakeXrcSrq {
  static constexpr uint32_t kCode = 0x111;

  uint64_t response;
  uint32_t srq_handle;
  uint32_t xrcd_handle;
  uint32_t cq_handle;
  uint32_t reserved;
};

// Its body and response are those of IB_USER_VERBS_CMD_OPEN_QP, but the daemon picks the number.
inline constexpr uint32_t kCreateXrcTarget = 0x112;

}  // namespace verbsd::abi
