#pragma once

#include <bitset>
#include <functional>
#include <optional>

#include "daemon/diagnosis/icmp_socket.h"
#include "daemon/diagnosis/size_search.h"
#include "protocol/roce/peer/path_probe.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::daemon {

class PeerProbe;

// A RoCE device's QP 1, as the probes use it.
struct ProbePort {
  std::function<void(const wire::Flow&, const wire::Mad&)> send;
  bool is_kernel_socket;  // So this host's firewall applies to it.
  List<PeerProbe> probes;

  // Returns true if the MAD is the reply to a probe, which is of no use to anything else.
  bool ConsumeReply(const wire::IpAddress& host, const wire::Mad& mad);
};

// Tries the path to one host. It asks whether the host's RoCE port answers, whether its TCP does,
// and then how long a datagram reaches it. docs/troubleshooting.md lists the packets.
class PeerProbe : public ListHook<PeerProbe> {
 public:
  struct Spec {
    SocketAddress source;
    SocketAddress peer;  // Its port is for TCP.
    int interface = 0;   // With zero, the route may use any.
    uint32_t size = 0;   // The IP datagram that needs to pass, if any.
    // A thorough probe takes seconds, to measure what a quick one only tests.
    bool is_thorough = false;
  };

  // With no `port` it leaves RoCE out. `on_done` is called once, and may destroy this object.
  PeerProbe(EventLoop& loop, const Spec& spec, ProbePort* port, std::function<void()> on_done);

  const PathFacts& facts() const { return facts_; }
  uint32_t size() const { return spec_.size; }
  Time started() const { return started_; }
  bool is_done() const { return !on_done_; }

 private:
  friend ProbePort;

  void OnTick();
  void TryPorts(Time now);
  bool HasTriedPorts(Time now) const;
  void ConnectTcp();
  void OnTcpResult(int error);
  void SendSizes();
  void OnUdpError(const IcmpError& error);
  bool OnMad(const wire::IpAddress& host, const wire::Mad& mad);
  void Finish();

  EventLoop& loop_;
  const Spec spec_;
  ProbePort* port_;
  std::function<void()> on_done_;
  const Time started_ = Now();
  PathFacts facts_;

  const roce::PathProbe requests_{Random<uint64_t>()};
  std::vector<Time> requested_at_;
  std::bitset<UINT8_MAX + 1> replies_;
  uint32_t ticks_ = 0;

  std::optional<IcmpSocket> udp_;
  bool has_tried_tcp_ = false;
  UniqueFd tcp_;
  Time keeps_tcp_until_{};
  std::optional<EventLoop::Watch> tcp_watch_;
  std::optional<SizeSearch> search_;
  bool is_lingering_ = false;  // The last sizes have been sent, and their answers may yet come.
  EventLoop::Timeout timer_{loop_, started_, [this] { OnTick(); }};
};

}  // namespace verbsd::daemon
