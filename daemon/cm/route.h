#pragma once

#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/device/device.h"
#include "protocol/roce/cm/connection.h"

namespace verbsd::daemon {

// An id's addresses, device and path, in the forms that librdmacm fills rdma_cm_id::route from.
struct CmRoute {
  uint16_t space = 0;
  std::optional<SocketAddress> source;
  std::optional<SocketAddress> destination;
  const Device* device = nullptr;
  roce::cm::Path path;
  bool has_path_record = false;

  // These answer QUERY_ROUTE, and the three options of QUERY.
  rdma_ucm_query_route_resp Whole() const;
  rdma_ucm_query_addr_resp Addresses() const;
  rdma_ucm_query_addr_resp Gids() const;
  std::vector<uint8_t> PathRecords() const;
};

// Serves RDMA_OPTION_IB_PATH: returns `path` with the values of the primary one of these records.
// Its two ends stay, since they belong to the id's addresses.
roce::cm::Path ApplyPathRecords(roce::cm::Path path, Bytes records);

}  // namespace verbsd::daemon
