#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "daemon/cm/abandoned_handshakes.h"
#include "daemon/cm/id.h"
#include "daemon/device/iwarp_device.h"
#include "daemon/net/port_mapper.h"

namespace verbsd::daemon {

// Takes an iWARP id from rdma_connect to the peer's MPA Reply. It finds the listener's TCP port,
// opens a stream, and tries again if the port or the MPA revision turns out to be wrong.
class Dialer {
 public:
  // What has lately been seen of a host's port mapper.
  enum class Mapper : uint8_t { kUnknown, kMovedNothing, kAbsent };

  // What the dialers of one device share.
  class Shared {
   public:
    explicit Shared(EventLoop& loop) : abandoned(loop) {}

    Mapper Recall(const wire::IpAddress& host) const;
    void Remember(const wire::IpAddress& host, Mapper mapper);

    AbandonedHandshakes abandoned;

   private:
    absl::flat_hash_map<wire::IpAddress, std::pair<Mapper, Time>> hosts_;  // With its expiry.
  };

  struct Error {
    int number;
    std::string why;
    Evidence evidence{.by_elimination = Cause::kTcpPortFiltered, .since = Now()};
  };

  // `on_done` is called once, after this has returned. It may destroy this object.
  Dialer(CmId& id, IwarpDevice& device, Shared& shared, iwarp::ConnectParams terms,
         std::function<void()> on_done);
  ~Dialer();

  // After `on_done`, there is either an error or a handshake that was accepted or rejected.
  const std::optional<Error>& error() const { return error_; }
  bool has_handshake() const { return handshake_ != nullptr; }
  Handshake& handshake() const { return *handshake_; }

 private:
  bool AskMapper();
  void OnAnswer(PortQuery::Answer answer);
  void GoOnAfter(Duration patience);
  void GoOn();
  void StartHandshake();
  std::unique_ptr<datapath::Stream> OpenStream() const;
  void OnReply();
  void OnFailure(Error error);
  void AbandonHandshake();

  CmId& id_;
  IwarpDevice& device_;
  Shared& shared_;
  const iwarp::ConnectParams terms_;
  std::function<void()> on_done_;
  iwarp::Options options_;
  SocketAddress target_;  // This has the TCP port, which a mapper may have changed.
  const bool is_remote_;
  bool may_ask_;
  Charge query_descriptor_;
  std::optional<PortQuery> query_;
  std::optional<EventLoop::Timeout> patience_;
  std::unique_ptr<Handshake> handshake_;
  std::optional<Error> error_;
  bool is_startup_error_ = false;
};

}  // namespace verbsd::daemon
