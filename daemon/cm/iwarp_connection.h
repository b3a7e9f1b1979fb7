#pragma once

#include <cstdint>
#include <memory>

#include "daemon/cm/dialer.h"
#include "daemon/cm/handshake.h"
#include "daemon/cm/id.h"
#include "daemon/device/iwarp_device.h"
#include "datapath/stream/iwarp_qp.h"

namespace verbsd::daemon {

// An id's iWARP connection. It takes a TCP stream through the MPA startup phase, passes it to a QP,
// and reports when that QP disconnects.
class IwarpConnection final : public CmConnection {
 public:
  // Creates the passive side, for an MPA Request that has arrived.
  IwarpConnection(std::unique_ptr<Handshake> request, Charge descriptor)
      : descriptor_(std::move(descriptor)), handshake_(std::move(request)) {}
  // Creates the active side, which connects and sends an MPA Request.
  IwarpConnection(CmId& owner, IwarpDevice& device, Dialer::Shared& dialers,
                  const rdma_ucm_conn_param& parameters);
  ~IwarpConnection() override;

  void DescribeRequest(rdma_ucm_event_resp& event) const override;
  void Accept(const rdma_ucm_conn_param& parameters) override;
  void Confirm() override { id().Require(connected_); }
  void Reject(uint8_t reason, Bytes private_data) override;
  void CatchUp() override;
  void Disconnect() override;
  void Establish() override { id().Require(connected_); }
  std::optional<Evidence> DescribeWait() const override;
  void OnQpDisconnected() override;

 private:
  bool is_requested() const;
  datapath::Worker& worker() const;
  datapath::IwarpQp& IdleQp(const Pause& pause) const;
  datapath::IwarpQp* ConnectedQp(const Pause& pause) const;
  datapath::IwarpQp* SendPostedWrs(const Pause& pause) const;
  void OnDialled();
  void PassStreamToQp(Handshake& handshake, auto agree);
  void Fail(const Dialer::Error& error);

  Charge descriptor_;  // For the stream.
  wire::QpNumber qp_number_{};
  // Until MPA's startup ends, the active side has a dialer, and the passive side a handshake.
  std::optional<Dialer> dialer_;
  std::unique_ptr<Handshake> handshake_;
  bool connected_ = false;  // The stream has been handed to the QP.
  bool ended_ = false;      // A failure or DISCONNECTED has been posted.
};

}  // namespace verbsd::daemon
