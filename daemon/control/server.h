#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include <absl/container/node_hash_map.h>

#include "config/settings.h"
#include "daemon/control/impatience.h"
#include "daemon/control/session.h"
#include "datapath/os/event_loop.h"

namespace verbsd::daemon {

// The control socket: accepts clients, and passes their requests to their sessions.
class Server {
 public:
  // Handles a request on a connection that has no session yet. Returns one if that opened it.
  using Opener = std::function<std::unique_ptr<Session>(Exchange&, const Peer&)>;

  // Anyone may connect, as with /dev/infiniband, unless the settings say private or name a group.
  Server(EventLoop& loop, const std::filesystem::path& runtime_dir,
         const config::Settings& settings, Quotas& quotas, Opener opener);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  bool has_clients() const { return !connections_.empty(); }
  // Messages that made no sense, other than a device's commands.
  uint64_t bad_requests() const { return bad_requests_; }
  Census TakeCensus() const;
  Listing ListFor(const Peer& reader) const;
  // To those clients it looks as if the daemon had stopped: they get IBV_EVENT_DEVICE_FATAL.
  void CloseSessionsOf(uint16_t device);

 private:
  struct Connection {
    UniqueFd socket;
    Peer peer;
    Charge charge;
    std::unique_ptr<Session> session;
    std::optional<EventLoop::Watch> watch;
  };

  void Accept();
  // False once the connection must close.
  bool Serve(Connection& connection);
  void Dispatch(Connection& connection, Exchange& exchange);

  EventLoop& loop_;
  std::filesystem::path path_;
  Quotas& quotas_;
  Opener opener_;
  Impatience impatience_;
  UniqueFd listener_;
  UniqueFd spare_ = MakeEventFd();  // Given up to turn a client away when descriptors run out.
  EventLoop::Watch watch_;
  absl::node_hash_map<int, Connection> connections_;
  uint64_t bad_requests_ = 0;
};

}  // namespace verbsd::daemon
