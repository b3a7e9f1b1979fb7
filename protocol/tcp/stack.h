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

// Hears that a socket or a listener is worth a look. It must only take note, and look later.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void OnReady() = 0;
};

// A connection, and its places in a stack. The stack shares it with the socket, since either may
// have finished with it first.
struct Tcb {
  using Unlink = boost::intrusive::link_mode<boost::intrusive::auto_unlink>;

  Tcb(Stack& owner, Host& host, Time now, const Connection::Spec& spec, const Segment* syn)
      : connection(host, now, spec, syn), stack(&owner) {}

  Connection connection;
  Stack* stack;
  Observer* observer = nullptr;
  Listener* listener = nullptr;  // Until it is accepted.
  bool listed = true;            // In the stack's table.
  bool in_time_wait = false;
  Time armed = kNever;
  boost::intrusive::list_member_hook<Unlink> turn;
  boost::intrusive::set_member_hook<Unlink> timer;
};

// One thread's TCP on one port: finds each segment's connection, gives connections turns at
// sending, and keeps their timers. It must outlive its sockets and listeners.
class Stack {
 public:
  // `secret` must be random. It makes sequence numbers unguessable.
  Stack(Port& port, PortCounters& counters, const SipKey& secret, const Settings& settings = {});
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;

  // Null if those endpoints are in use.
  std::unique_ptr<Socket> Connect(Time now, const Endpoints& ends, uint8_t traffic_class = 0);
  // 0.0.0.0 stands for every IPv4 address, and :: for every IPv6 one. Null if it is in use.
  std::unique_ptr<Listener> Listen(const wire::IpAddress& address, uint16_t port, size_t backlog);
  // Takes over a connection from another stack, which must be still meanwhile. False if it is over.
  bool Adopt(Socket& socket);
  // Resets every connection.
  void AbortAll(int error);

  // Takes an IP datagram for one of this host's addresses. `l4_checksum_verified` says that a NIC
  // has checked it.
  void Receive(Time now, Bytes datagram, bool l4_checksum_verified = false);
  // Sends about `budget` segments, if there are so many.
  void Transmit(Time now, uint32_t budget);
  bool has_output() const { return !turns_.empty(); }
  void OnTimer(Time now);
  // Nothing is due before this.
  Time deadline() const { return timers_.empty() ? kNever : timers_.begin()->armed; }

  bool HasConnection(const Endpoints& ends) const { return table_.contains(ends); }
  size_t connection_count() const { return table_.size(); }
  const PagePool& pages() const { return host_.pages; }

 private:
  friend class Listener;
  friend class Socket;

  struct Sooner {
    bool operator()(const Tcb& a, const Tcb& b) const { return a.armed < b.armed; }
  };
  using Turns =
      boost::intrusive::list<Tcb,
                             boost::intrusive::member_hook<Tcb, decltype(Tcb::turn), &Tcb::turn>,
                             boost::intrusive::constant_time_size<false>>;
  using Timers = boost::intrusive::multiset<
      Tcb, boost::intrusive::member_hook<Tcb, decltype(Tcb::timer), &Tcb::timer>,
      boost::intrusive::compare<Sooner>, boost::intrusive::constant_time_size<false>>;

  std::shared_ptr<Tcb> Open(Time now, const Endpoints& ends, uint8_t traffic_class,
                            const Segment* syn);
  Listener* FindListener(const Endpoints& ends) const;
  // Follows anything that happens to a connection. It may destroy it.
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
