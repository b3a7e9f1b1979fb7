#pragma once

#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <list>
#include <optional>
#include <string>

#include <absl/container/flat_hash_set.h>

#include "daemon/cm/event_signal.h"
#include "daemon/cm/id.h"
#include "daemon/control/session.h"

namespace verbsd::daemon {

// One rdma_event_channel: serves the commands that librdmacm would write to the kernel, and queues
// its ids' events.
class CmChannel final : public Session {
 public:
  // Serves abi::Call::kOpenCm.
  CmChannel(CmService& service, const Peer& peer, Exchange& exchange);
  CmChannel(const CmChannel&) = delete;
  CmChannel& operator=(const CmChannel&) = delete;
  ~CmChannel() override;

  const Peer& peer() const { return peer_; }
  const std::string& visible_devices() const { return visible_devices_; }
  bool has_room() const { return ids_.size() < kMaxIds && events_.size() < kMaxEvents; }

  void Adopt(CmId& id) { ids_.insert(&id); }
  // `owner` is the id that the event counts against: for a request, the listener.
  void Post(CmId& owner, const rdma_ucm_event_resp& event);

  // Takes back the unread CONNECT_REQUEST that made this id, and destroys the id.
  void WithdrawRequest(CmId& id);

  void Handle(Exchange& exchange) override;
  void AddTo(Census& census) const override;
  void List(Listing& listing) const override;

 private:
  static constexpr size_t kMaxIds = 1 << 16;
  static constexpr size_t kMaxEvents = 4 * kMaxIds;

  struct Queued {
    CmId* owner;
    rdma_ucm_event_resp event;
  };
  using Events = std::list<Queued>;

  void Dispatch(uint32_t command, Exchange& exchange);
  CmId& Id(uint32_t number) const;
  void CreateId(Exchange& exchange);
  // Returns how many of its events the application has to acknowledge.
  uint32_t DestroyId(CmId& id);
  void GetEvent(Exchange& exchange);
  void SetOption(Exchange& exchange);
  void Accept(Exchange& exchange);
  void Join(Exchange& exchange);
  void Leave(Exchange& exchange);
  void Migrate(Exchange& exchange);

  Events TakeEvents(auto matches);
  // Counts it as reported.
  rdma_ucm_event_resp TakeFirst(Events& events);
  // Keeps a signal out for as long as there is an event.
  void UpdateSignal();

  CmService& service_;
  Peer peer_;
  std::string visible_devices_;
  uint64_t secret_;  // Whoever knows it may move ids out of this channel.
  EventSignal signal_;
  bool signal_out_ = false;
  std::optional<rdma_ucm_event_resp> promised_;  // To a GetEvent that is on its way.
  absl::flat_hash_set<CmId*> ids_;
  Events events_;
};

}  // namespace verbsd::daemon
