#pragma once

#include <memory>

#include "daemon/cm/connection.h"
#include "daemon/device/device.h"
#include "protocol/roce/cm/connection.h"

namespace verbsd::daemon {

class CmService;

// One device's connection manager: all that the RDMA CM does differently on each transport before
// an id has a connection. Linux has ib_cm and iw_cm for this.
class CmAgent {
 public:
  static std::unique_ptr<CmAgent> For(CmService& service, Device& device);
  virtual ~CmAgent() = default;

  virtual bool has_path_records() const = 0;
  // Returns whether a listener needs its port in the kernel's TCP as well.
  virtual bool needs_tcp_port() const = 0;
  // Starts to resolve the next hop to a peer, and refuses if there is no route.
  virtual void Resolve(const SocketAddress& peer, const AddressPair& gids) = 0;
  // Serves rdma_init_qp_attr, and returns the attribute mask.
  virtual unsigned QpAttributes(const CmId& id, ibv_qp_attr& attributes) const = 0;
  virtual std::unique_ptr<CmConnection> Connect(CmId& id, const roce::cm::Path& path,
                                                const rdma_ucm_conn_param& parameters) = 0;
};

}  // namespace verbsd::daemon
