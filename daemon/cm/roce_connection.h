#pragma once

#include "daemon/cm/id.h"
#include "protocol/roce/cm/manager.h"

namespace verbsd::daemon {

// An id's RoCE connection. It translates between the ucma ABI and the InfiniBand CM.
class RoceConnection final : public CmConnection, public roce::cm::User {
 public:
  // Creates the passive side, for a REQ or SIDR_REQ that has arrived.
  explicit RoceConnection(roce::cm::Connection& request)
      : peer_(request.path().flow.destination), connection_(&request) {}
  // Creates the active side, which sends a REQ or SIDR_REQ.
  RoceConnection(CmId& owner, roce::cm::Manager& manager, const roce::cm::Path& path,
                 const rdma_ucm_conn_param& parameters);
  RoceConnection(RoceConnection&&) = delete;
  ~RoceConnection() override;

  void DescribeRequest(rdma_ucm_event_resp& event) const override;
  void Accept(const rdma_ucm_conn_param& parameters) override;
  void Confirm() override { connection_->Confirm(); }
  void Reject(uint8_t reason, Bytes private_data) override;
  void CatchUp() override;
  void Disconnect() override;
  void Establish() override;
  std::optional<Evidence> DescribeWait() const override;
  const roce::cm::Path* path() const override { return &connection_->path(); }
  void AddQpAttributes(ibv_qp_attr& attributes, unsigned& mask) const override;

  void OnEvent(const roce::cm::Event& event) override;
  bool Loses(verbs::Direction direction) override;

 private:
  // Calls `action` with a Pause and the QP, if that is still there.
  void WithQp(auto action) const;
  bool is_established() const {
    return connection_->state() == roce::cm::Connection::State::kEstablished;
  }
  void ReportFailure(const roce::cm::Event& event) const;
  void Describe(const roce::cm::Terms& terms, Bytes private_data, rdma_ucm_event_resp& event) const;

  const wire::IpAddress peer_;
  wire::QpNumber qp_number_{};
  roce::cm::Connection* connection_ = nullptr;
};

}  // namespace verbsd::daemon
