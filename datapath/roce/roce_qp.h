#pragma once

#include "datapath/queues/qp.h"
#include "protocol/roce/base/queue_pair.h"

namespace verbsd::datapath {

class RocePort;

class RoceQp final : public Qp {
 public:
  RoceQp(Context& context, const Spec& spec, RocePort& port);
  ~RoceQp() override;

  roce::QueuePair& roce() const { return roce_; }
  RocePort& port() const { return port_; }

  void Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path) override {
    roce_.Modify(changes, mask, path);
  }
  std::string peer() const override;

  // The payloads of consecutive packets are written to memory together, and share one ACK. So
  // EndReceiveBatch must follow Receive before any other QP of the worker runs or receives.
  void Receive(const wire::Envelope& envelope, Bytes udp_payload, const wire::Packet& packet);
  void EndReceiveBatch();

 private:
  Qp* LocalPeer() const override;

  RocePort& port_;
  roce::QueuePair& roce_;
};

}  // namespace verbsd::datapath
