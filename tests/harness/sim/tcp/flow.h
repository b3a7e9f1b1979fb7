#pragma once

#include <memory>

#include "protocol/tcp/socket.h"
#include "protocol/tcp/stack.h"
#include "tests/harness/sim/network.h"

namespace verbsd::sim {

// A TCP connection (Reno with SACK) that sends as fast as it can through a switch port.
class TcpFlow {
 public:
  TcpFlow(Network& network, SwitchPort& port) : network_(network), port_(port) {
    const wire::IpAddress from = AddressOf(101), to = AddressOf(102);
    listener_ = receiver_.stack.Listen(to, 5001, 1);
    sender_.socket = sender_.stack.Connect(network.now(), {from, to, 4000, 5001});
    Poll();
  }

  // The bytes of the frames that have passed the port.
  double bytes_on_wire = 0;

 private:
  struct End final : tcp::IpLayer {
    explicit End(TcpFlow& of) : flow(of) {}

    size_t mtu() const override { return 1500; }
    MutableBytes Reserve(size_t size) override {
      datagram.resize(size);
      return datagram;
    }
    void Commit(const wire::IpAddress& /*to*/) override { flow.Carry(*this); }

    TcpFlow& flow;
    Buffer datagram;
    PortCounters counters;
    tcp::Stack stack{*this, counters, {}};
    std::unique_ptr<tcp::Socket> socket;
  };

  void Carry(const End& from) {
    const bool forward = &from == &sender_;
    const std::optional<Time> departure =
        forward ? port_.Enqueue(network_.now(), from.datagram.size()) : network_.now();
    if (!departure) return;
    if (forward) {
      bytes_on_wire += static_cast<double>(from.datagram.size() + SwitchPort::kEthernetOverhead);
    }
    network_.At(*departure + network_.latency, [this, forward, datagram = from.datagram] {
      (forward ? receiver_ : sender_).stack.Receive(network_.now(), datagram, true);
    });
  }

  void Poll() {
    if (!receiver_.socket) receiver_.socket = listener_->Accept();
    if (receiver_.socket) {
      while (receiver_.socket->Read(data_) != 0) continue;
      while (sender_.socket->Write(Bytes(data_).first(sender_.socket->segment_size())) != 0)
        continue;
    }
    for (End* end : {&sender_, &receiver_}) {
      end->stack.OnTimer(network_.now());
      end->stack.Transmit(network_.now(), 64);
    }
    network_.After(Duration(network_.rng.Between(1, 4000)), [this] { Poll(); });
  }

  Network& network_;
  SwitchPort& port_;
  End sender_{*this};
  End receiver_{*this};
  std::unique_ptr<tcp::Listener> listener_;
  Buffer data_ = Buffer(16384);
};

}  // namespace verbsd::sim
