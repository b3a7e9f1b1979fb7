#pragma once

#include <cstdint>
#include <memory>

#include "daemon/cm/connection.h"
#include "daemon/cm/handshake.h"
#include "datapath/queues/qp.h"

namespace verbsd::daemon {

// Takes a stream through MPA's startup and gives it to a QP, which it then watches.
class IwarpConnection final : public CmConnection {
 public:
  // For a request that has come.
  explicit IwarpConnection(std::unique_ptr<Handshake> request) : handshake_(std::move(request)) {}
  // Sends one.
  IwarpConnection(CmId& owner, const rdma_ucm_conn_param& parameters);
  IwarpConnection(const IwarpConnection&) = delete;
  IwarpConnection& operator=(const IwarpConnection&) = delete;
  ~IwarpConnection() override;

  void DescribeRequest(rdma_ucm_event_resp& event) const override;
  bool Accept(const rdma_ucm_conn_param& parameters) override;
  bool Confirm() override { return tether_ != nullptr; }
  bool Reject(uint8_t reason, Bytes private_data) override;
  bool Disconnect() override;
  bool Establish() override { return tether_ != nullptr; }

  // Reports the end of the connection, if the QP has left it.
  void CheckEnded();

 private:
  bool is_requested() const;
  datapath::Worker& WorkerOfQp() const;
  datapath::Qp& IdleQp() const;
  void Dial();
  std::unique_ptr<datapath::Stream> OpenStream() const;
  void OnReply();
  void HandOver(auto agree);
  void Fail(int error, const std::string& why);

  uint32_t qp_number_ = 0;
  iwarp::Terms terms_;
  iwarp::Options options_;
  std::unique_ptr<Handshake> handshake_;
  std::shared_ptr<datapath::Qp::Tether> tether_;
  bool ended_ = false;
};

}  // namespace verbsd::daemon
