#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/counters.h"
#include "protocol/tcp/segment.h"
#include "protocol/tcp/stream_buffer.h"
#include "protocol/time.h"

namespace verbsd::tcp {

using namespace std::chrono_literals;

struct Settings {
  // These are upper bounds: memory is held only for data that is waiting.
  uint32_t send_buffer = 512 << 10;
  uint32_t receive_buffer = 512 << 10;

  Duration handshake_timeout = 30s;
  // How long retransmissions or window probes may go unanswered: R2 of RFC 9293 3.8.3.
  Duration user_timeout = 100s;
  Duration keep_alive_idle = 30s;
  Duration keep_alive_interval = 10s;
  int keep_alive_probes = 6;
  // How long an orphaned connection may take to close.
  Duration linger = 60s;
  Duration time_wait = 60s;
  size_t max_time_wait = 8192;  // The most connections that may be in TIME-WAIT.
};

// The interface to the IP layer. It never refuses a datagram: it drops what it cannot send.
class IpLayer {
 public:
  virtual ~IpLayer() = default;

  // Returns the size of the largest IP datagram.
  virtual size_t mtu() const = 0;
  virtual bool offloads_checksum() const { return false; }
  // Returns a buffer for an IP datagram, which Commit sends.
  virtual MutableBytes Reserve(size_t size) = 0;
  virtual void Commit(const wire::IpAddress& destination) = 0;

  // Offers a datagram that matches no connection here and opens none. If this returns false, the
  // stack responds as for the CLOSED state.
  virtual bool ForwardUnmatched(const Endpoints& /*ends*/, Bytes /*datagram*/) { return false; }
  // The stack calls this when it removes a connection.
  virtual void OnRemoved(const Endpoints& /*ends*/) {}
};

// The state that all the connections of one stack share.
struct Host {
  // Builds a segment in place. `fill` writes the payload.
  void Send(const Endpoints& ends, uint8_t traffic_class, const Segment& segment,
            size_t payload_size, auto fill) {
    const MutableBytes datagram =
        ip.Reserve(ends.header_size() + segment.options_size() + payload_size);
    fill(datagram.last(payload_size));
    EmitSegment(ends, traffic_class, segment, datagram, ip.offloads_checksum());
    ip.Commit(ends.remote);
    counters.Add(PortCounter::kTcpOutSegs);
    if (segment.has(kRst)) counters.Add(PortCounter::kTcpOutRsts);
  }

  void Send(const Endpoints& ends, uint8_t traffic_class, const Segment& segment) {
    Send(ends, traffic_class, segment, 0, [](MutableBytes) {});
  }

  // Answers a segment that belongs to no connection (RFC 9293 3.10.7.1).
  void ReplyWithReset(const Endpoints& ends, const Segment& segment) {
    if (segment.has(kRst)) return;
    if (segment.has(kAck)) return Send(ends, 0, {.seq = segment.ack, .flags = kRst});
    Send(ends, 0, {.ack = segment.seq + segment.length(), .flags = kRst | kAck});
  }

  IpLayer& ip;
  PortCounters& counters;
  Settings settings;
  PagePool pages;
};

}  // namespace verbsd::tcp
