#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "config/settings.h"
#include "daemon/control/descriptor_screen.h"
#include "daemon/control/interrupt_timer.h"
#include "daemon/control/session.h"
#include "datapath/os/event_loop.h"

namespace verbsd::daemon {

// The server of the control socket. It accepts clients, and passes requests to their sessions.
class Server {
 public:
  // Handles a request on a connection that has no session. Returns the new session, or null.
  using Opener = std::function<std::unique_ptr<Session>(Exchange&, const Client&)>;

  // Anyone may connect, as with /dev/infiniband, unless the settings say private or name a group.
  Server(EventLoop& loop, const std::filesystem::path& runtime_dir,
         const config::Settings& settings, Quotas& quotas, Opener opener);
  ~Server();

  bool has_clients() const { return !connections_.empty(); }
  // Counts invalid requests, except for uverbs commands, which each device counts.
  uint64_t bad_requests() const { return bad_requests_; }
  // Counts the requests that failed for want of descriptors or memory, within the configured
  // limits.
  uint64_t shortages() const { return shortages_; }
  ObjectCounts CountObjects() const;
  Listing ListFor(const Client& reader) const;
  // Whether a client that is still connected has the device open.
  bool IsOpen(uint16_t device) const;
  // Those clients get IBV_EVENT_DEVICE_FATAL, as if the daemon had stopped.
  void CloseSessionsOf(uint16_t device);
  // So do those whose sessions have failed, which are closed as if they had hung up.
  void CloseFailedSessions();

 private:
  struct Connection {
    UniqueFd socket;
    Client client;
    Charge charge;
    std::unique_ptr<Session> session;
    std::optional<EventLoop::Watch> watch;
    std::shared_ptr<datapath::BlockingCall> stalled_screening;
    std::optional<EventLoop::Timeout> timer;  // It continues a request, or the closing.
  };
  struct Message;

  void WatchListener();
  void Accept();
  void Admit(UniqueFd& socket);
  void TurnAway(const UniqueFd& socket, const std::exception& failure);
  void Close(int fd);
  // Receives one request, and answers it once its descriptors have been screened.
  void Serve(int fd);
  void AnswerLater(Connection& connection, const std::shared_ptr<Message>& message);
  // Returns false if the connection must be closed.
  bool Answer(Connection& connection, Message& message);
  void Dispatch(Connection& connection, Exchange& exchange);
  // Returns a refusal that says which limit was reached, or what the daemon is short of.
  Exchange ExplainShortage(const std::string& who, const std::exception& failure);

  EventLoop& loop_;
  std::filesystem::path path_;
  Quotas& quotas_;
  Opener opener_;
  const bool is_private_;
  DescriptorScreen screen_;
  InterruptTimer interrupt_timer_;
  UniqueFd listener_;
  UniqueFd spare_ = MakeEventFd();  // Closed on EMFILE, to tell a client why it is turned away.
  std::optional<EventLoop::Watch> watch_;
  std::optional<EventLoop::Timeout> accept_again_;
  absl::flat_hash_map<int, std::unique_ptr<Connection>> connections_;
  uint64_t bad_requests_ = 0;
  uint64_t shortages_ = 0;
};

}  // namespace verbsd::daemon
