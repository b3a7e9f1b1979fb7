#pragma once

#include <rdma/rdma_user_cm.h>
#include <sys/socket.h>

#include <cstdint>

#include "protocol/wire/big_endian.h"
#include "protocol/wire/ip_address.h"

// The parts of librdmacm's commands that the kernel's header lacks, or has only from Linux 6.18.
namespace verbsd::daemon::ucma {

inline constexpr uint32_t kResolveIbService = 23;
inline constexpr uint32_t kWriteCmEvent = 24;
inline constexpr uint32_t kQueryIbService = 3;

// The start of rdma_ucm_write_cm_event. The rest is never used.
struct WriteCmEvent {
  uint32_t id;
  uint32_t reserved;
  uint32_t event;
  uint32_t status;
  uint64_t argument;
};

// This is sockaddr_ib.
struct IbAddress {
  uint16_t family = AF_IB;
  wire::Be16 pkey;
  wire::Be32 flow_info;
  wire::IpAddress gid;
  wire::Be64 service_id;
  wire::Be64 service_id_mask;
  uint64_t scope = 0;
};
static_assert(sizeof(IbAddress) == 48);

}  // namespace verbsd::daemon::ucma
