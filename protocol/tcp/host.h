#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/counters.h"
#include "protocol/tcp/segment.h"
#include "protocol/tcp/stream_buffer.h"
#include "protocol/time.h"

// What a connection needs from its surroundings.
namespace verbsd::tcp {

using namespace std::chrono_literals;

struct Settings {
  // Upper bounds: memory is held only for data that is waiting.
  uint32_t send_buffer = 512 << 10;
  uint32_t receive_buffer = 512 << 10;

  Duration handshake_timeout = 30s;
  // How long retransmissions or window probes may go unanswered: R2 of RFC 9293 3.8.3.
  Duration user_timeout = 100s;
  Duration keep_alive_idle = 30s;
  Duration keep_alive_interval = 10s;
  int keep_alive_probes = 6;
  // How long a connection may take to close once its user has gone.
  Duration linger = 60s;
  Duration time_wait = 60s;
  size_t max_time_wait = 8192;  // Connections.
};

// Where segments go. It never refuses one: what it cannot send is lost, as on a wire.
class Port {
 public:
  virtual ~Port() = default;

  // The largest IP datagram.
  virtual size_t mtu() const = 0;
  // Whether it fills in the TCP checksum.
  virtual bool offloads_checksum() const { return false; }
  // Room for an IP datagram, which Commit sends.
  virtual MutableBytes Reserve(size_t size) = 0;
  virtual void Commit(const wire::IpAddress& destination) = 0;

  // Offers a datagram that is for no connection here and opens none. If nobody else takes it, the
  // stack answers as for a closed port.
  virtual bool PassOn(const Endpoints& /*ends*/, Bytes /*datagram*/) { return false; }
  // A connection has left the stack.
  virtual void OnRemoved(const Endpoints& /*ends*/) {}
};

// What the connections of one stack share.
struct Host {
  // Builds a segment in place. `fill` writes the payload.
  void Send(const Endpoints& ends, uint8_t traffic_class, const Segment& segment,
            size_t payload_size, auto fill) {
    const MutableBytes datagram =
        port.Reserve(ends.header_size() + segment.options_size() + payload_size);
    fill(datagram.last(payload_size));
    EmitSegment(ends, traffic_class, segment, datagram, port.offloads_checksum());
    port.Commit(ends.remote);
    counters.Add(PortCounter::kTcpOutSegs);
    if (segment.has(kRst)) counters.Add(PortCounter::kTcpOutRsts);
  }

  void Send(const Endpoints& ends, uint8_t traffic_class, const Segment& segment) {
    Send(ends, traffic_class, segment, 0, [](MutableBytes) {});
  }

  // Answers a segment that belongs to no connection (RFC 9293 3.10.7.1).
  void Refuse(const Endpoints& ends, const Segment& segment) {
    if (segment.has(kRst)) return;
    if (segment.has(kAck)) return Send(ends, 0, {.seq = segment.ack, .flags = kRst});
    Send(ends, 0, {.ack = segment.seq + segment.length(), .flags = kRst | kAck});
  }

  Port& port;
  PortCounters& counters;
  Settings settings;
  PagePool pages;
};

}  // namespace verbsd::tcp
