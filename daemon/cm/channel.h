#pragma once

#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <absl/container/flat_hash_set.h>

#include "daemon/cm/event_queue.h"
#include "daemon/cm/id.h"
#include "daemon/control/test_run.h"

namespace verbsd::daemon {

// One rdma_event_channel, like a ucma_file in Linux. It serves the commands that librdmacm would
// write to /dev/infiniband/rdma_cm, and queues the events of its ids.
class CmChannel final : public Session {
 public:
  // Serves abi::Call::kOpenCm.
  CmChannel(CmService& service, const Client& client, Exchange& exchange);
  ~CmChannel() override;

  const Client& client() const { return client_; }
  const std::string& visible_devices() const { return visible_devices_; }
  bool has_room() const { return ids_.size() < kMaxIds && events_.size() < kMaxEvents; }
  // Returns true only once, so that a program that retries, or has many ids, gets one line of
  // advice.
  bool IsFirstHint() { return !std::exchange(hinted_, true); }

  void AddId(CmId& id) { ids_.insert(&id); }
  // `owner` is the id that the event counts against, which for a CONNECT_REQUEST is the listener.
  void Post(CmId& owner, const rdma_ucm_event_resp& event);

  // Removes the unread CONNECT_REQUEST that created this id, and destroys the id.
  void WithdrawRequest(CmId& id);

  void Handle(Exchange& exchange) override;
  void CountObjects(ObjectCounts& counts) const override;
  void List(Listing& listing) const override;

 private:
  static constexpr size_t kMaxIds = 1 << 16;
  static constexpr size_t kMaxEvents = 4 * kMaxIds;

  using Queued = CmEventQueue::Entry;
  using Events = CmEventQueue::Entries;

  // Returns the errno with which an injected fault fails the command, or zero.
  int ErrorOfCommand(uint32_t command, Bytes body);
  void Dispatch(uint32_t command, Exchange& exchange);
  void DispatchPeerCommand(uint32_t command, Exchange& exchange);
  CmId& FindId(uint32_t number) const;
  // Unlike FindId, this refuses an id whose device has been removed.
  CmId& Id(uint32_t number) const;
  void RequireRoomForEvent() const;
  void CreateId(Exchange& exchange);
  void Bind(Exchange& exchange);
  void ResolveAddr(Exchange& exchange);
  void Query(Exchange& exchange);
  // Returns how many of its events the application has to acknowledge.
  uint32_t DestroyId(CmId& id);
  void GetEvent(Exchange& exchange);
  void SetOption(Exchange& exchange);
  void Accept(Exchange& exchange);
  void Join(Exchange& exchange, CmId& id, uint64_t user_handle, const SocketAddress& group,
            uint16_t flags);
  void Leave(Exchange& exchange);
  void Migrate(Exchange& exchange);
  void YieldTcpPort(const Binding& socket);
  void RetakeTcpPort(const Binding& socket);

  Events TakeEvents(const CmEventQueue::Key& key);
  // Counts an event that has left the queue as read by the application.
  rdma_ucm_event_resp Report(const Queued& queued);
  // Keeps the channel's descriptor readable for as long as there is an event.
  void UpdateNotification();

  CmService& service_;
  Client client_;
  const std::string name_ = absl::StrCat("pid ", client_.pid, " (", client_.command, ")");
  TestRun::Member membership_{client_, *this, name_};
  Charge descriptors_ = client_.ChargeFor(Resource::kDescriptors, 3);  // With the connection.
  std::string visible_devices_;
  uint64_t secret_;  // What rdma_migrate_id must present to move an id out of this channel.
  // The channel's descriptor is a socket, so that the shim can wait for the notification (one byte)
  // without reading it, and read it without waiting.
  UniqueFd daemon_end_, client_end_;
  bool notified_ = false;  // From sending the byte until GetEvent, or until we take it back.
  bool hinted_ = false;
  bool repeats_command_ = false;  // The shim was told to ask again, so the next call is not new.
  std::optional<rdma_ucm_event_resp> reserved_event_;  // For a GetEvent that is in flight.
  absl::flat_hash_set<CmId*> ids_;
  CmEventQueue events_;
};

}  // namespace verbsd::daemon
