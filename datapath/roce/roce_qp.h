#pragma once

#include <vector>

#include "datapath/queues/qp.h"
#include "datapath/roce/faulty_port.h"
#include "protocol/roce/base/queue_pair.h"

namespace verbsd::datapath {

class RocePort;

class RoceQp : public Qp {
 public:
  RoceQp(Context& context, const Spec& spec, RocePort& port);
  ~RoceQp() override;

  roce::QueuePair& roce() const { return roce_; }
  RocePort& port() const { return port_; }

  void Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path) override {
    roce_.Modify(changes, mask, path);
  }
  std::string peer() const override;
  Ends ends() const override { return {roce_.flow().destination}; }
  wire::IpAddress local_address() const override { return roce_.flow().source; }
  uint32_t mtu() const override;
  void HurryDelayed() override;
  void OnDrop(PortCounter reason, uint32_t packets) override;

  // The payloads of consecutive packets are written to memory together, and share one ACK. So
  // EndReceiveBatch must follow Receive before any other QP of the worker runs or receives.
  void Receive(const wire::Envelope& envelope, Bytes udp_payload, const wire::Packet& packet);
  void EndReceiveBatch();

 protected:
  // The packets that it holds go with it. Its batch must have ended.
  void MoveTo(Context& to);
  // Ends the batch although its writes have stalled, since the context is going away.
  void AbandonBatch();

 private:
  friend class FaultyPort;

  // A packet that came while the client was stalled.
  struct HeldPacket {
    wire::Flow flow;
    wire::Packet packet;
    std::vector<uint8_t> bytes;  // Its IP and UDP headers, and then its payload.
  };

  Qp* LocalPeer() const override;
  void UseFaults(QpFaults* faults) override;
  // An XRC request for this SRQ is about to be delivered.
  virtual void PrepareFor(uint32_t /*srq*/) {}
  void Deliver(const wire::Envelope& envelope, const wire::Packet& packet);
  void Hold(const wire::Envelope& envelope, const wire::Packet& train);
  size_t HeldBytes() const;
  std::vector<HeldPacket> TakeHeld();
  void DeliverHeld() override;

  RocePort& port_;
  roce::QueuePair& roce_;
  bool in_batch_ = false;
  AddressPair arriving_;  // The addresses of the packet that is being delivered.
  std::vector<HeldPacket> held_;
  std::unique_ptr<FaultyPort> faulty_port_;
};

}  // namespace verbsd::datapath
