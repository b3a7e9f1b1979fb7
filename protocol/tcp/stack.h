#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <absl/container/flat_hash_map.h>
#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>

#include "protocol/tcp/connection.h"
#include "protocol/tcp/host.h"
#include "protocol/tcp/siphash.h"

namespace verbsd::tcp {

class Listener;
class Socket;
class Stack;

// Is notified when a socket or listener is ready. OnReady must not call back into the stack.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void OnReady() = 0;
};

// A transmission control block: a connection and its links in a stack. The stack and the socket
// share it, since either may finish with it first.
struct Tcb {
  using Unlink = boost::intrusive::link_mode<boost::intrusive::auto_unlink>;

  Tcb(Stack& owner, Host& host, Time now, const Connection::Spec& spec, const Segment* syn)
      : connection(host, now, spec, syn), stack(&owner) {}

  Connection connection;
  Stack* stack;
  Observer* observer = nullptr;
  Listener* listener = nullptr;  // This is set until the connection is accepted.
  bool in_table = true;
  bool in_time_wait = false;
  Time armed = kNever;
  boost::intrusive::list_member_hook<Unlink> turn;
  boost::intrusive::set_member_hook<Unlink> timer;
};

// One thread's TCP on one interface. It demultiplexes segments, schedules the connections' output
// round-robin, and runs their timers. It must outlive its sockets and listeners.
class Stack {
 public:
  // `secret` must be random. It makes sequence numbers unguessable.
  Stack(IpLayer& ip, PortCounters& counters, const SipKey& secret, const Settings& settings = {});
  Stack(Stack&&) = delete;

  // Returns null if the four-tuple is in use.
  std::unique_ptr<Socket> Connect(Time now, const Endpoints& ends, uint8_t traffic_class = 0);
  // 0.0.0.0 and :: are the wildcards of their families. Returns null if the address is in use.
  std::unique_ptr<Listener> Listen(const wire::IpAddress& address, uint16_t port, size_t backlog);
  // Takes a connection from another stack, which must be paused. Returns false if it has closed.
  bool Adopt(Socket& socket);
  // Resets every connection.
  void AbortAll(int error);

  // Takes an IP datagram that is for this host. With `l4_checksum_verified`, a NIC has checked it.
  void Receive(Time now, Bytes datagram, bool l4_checksum_verified = false);
  // Sends up to about `budget` segments.
  void Transmit(Time now, uint32_t budget);
  bool has_output() const { return !turns_.empty(); }
  void OnTimer(Time now);
  // No timer expires before this time.
  Time deadline() const { return timers_.empty() ? kNever : timers_.begin()->armed; }

  bool HasConnection(const Endpoints& ends) const { return table_.contains(ends); }
  size_t connection_count() const { return table_.size(); }
  const PagePool& pages() const { return host_.pages; }

 private:
  friend class Listener;
  friend class Socket;

  struct EarlierDeadline {
    bool operator()(const Tcb& a, const Tcb& b) const { return a.armed < b.armed; }
  };
  using Turns =
      boost::intrusive::list<Tcb,
                             boost::intrusive::member_hook<Tcb, decltype(Tcb::turn), &Tcb::turn>,
                             boost::intrusive::constant_time_size<false>>;
  using Timers = boost::intrusive::multiset<
      Tcb, boost::intrusive::member_hook<Tcb, decltype(Tcb::timer), &Tcb::timer>,
      boost::intrusive::compare<EarlierDeadline>, boost::intrusive::constant_time_size<false>>;

  std::shared_ptr<Tcb> Open(Time now, const Endpoints& ends, uint8_t traffic_class,
                            const Segment* syn);
  Listener* FindListener(const Endpoints& ends) const;
  // This must follow every event on a connection. It may destroy the TCB.
  void Update(Tcb& tcb);
  void Arm(Tcb& tcb);
  void Remove(Tcb& tcb);

  Host host_;
  SipKey secret_;
  Turns turns_;
  Timers timers_;
  absl::flat_hash_map<Endpoints, std::shared_ptr<Tcb>> table_;
  absl::flat_hash_map<std::pair<wire::IpAddress, uint16_t>, Listener*> listeners_;
  size_t time_wait_count_ = 0;
};

}  // namespace verbsd::tcp
