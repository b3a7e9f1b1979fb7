#pragma once

#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <memory>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "daemon/cm/addressing.h"
#include "daemon/cm/connection.h"
#include "daemon/cm/port_space.h"
#include "daemon/control/session.h"

namespace verbsd::daemon {

class CmChannel;
class CmService;
class IwarpListener;

// An rdma_cm_id: what a socket is to TCP. Each verb refuses when it is out of turn.
class CmId {
 public:
  CmId(CmService& service, CmChannel& channel, uint32_t number, uint16_t space, bool datagram);
  CmId(const CmId&) = delete;
  CmId& operator=(const CmId&) = delete;
  ~CmId();

  uint32_t number() const { return number_; }
  bool datagram() const { return datagram_; }
  CmChannel& channel() const { return *channel_; }
  void MoveTo(CmChannel& channel) { channel_ = &channel; }
  // The library's own name for it, which comes back in events. Until it has one it gets none.
  void SetUserHandle(uint64_t handle) { user_handle_ = handle; }

  Row Describe() const;

  void SetOption(uint32_t name, Bytes value);
  void Bind(const SocketAddress& address);
  void Listen(uint32_t backlog);
  void ResolveAddress(const std::optional<SocketAddress>& source, SocketAddress destination,
                      Duration timeout);
  void ResolveRoute();
  void Connect(const rdma_ucm_conn_param& parameters);
  void Accept(const rdma_ucm_conn_param& parameters);
  void Reject(uint8_t reason, Bytes private_data);
  void Disconnect();
  void Notify(uint32_t event);
  rdma_ucm_query_route_resp QueryRoute() const;
  ib_uverbs_qp_attr QpAttributes(uint32_t state) const;

  void Join(uint32_t number, uint64_t user_handle, const SocketAddress& group);
  bool HasJoined(uint32_t number) const { return joins_.contains(number); }
  // Returns how many of its events the application has read.
  uint32_t Leave(uint32_t number);

  void OnQpDisconnected();
  // The id lets go of its device, tells the application, and from then on can only be destroyed.
  void OnDeviceRemoval();

  // A request's id is not the application's to use until it has read of it.
  bool is_announced() const { return announced_; }
  void Announce() { announced_ = true; }

  // For a listener.
  bool is_listening() const { return binding_.listening; }
  bool ListensOn(const Device& device) const;
  bool has_room() const;
  IwarpListener* iwarp_listener() const { return iwarp_listener_.get(); }
  // A request has left the backlog, which makes room for another.
  void OnRequestGone();
  // Makes a new id for a request, and tells the application.
  void Spawn(const LocalAddress& local, const SocketAddress& peer,
             std::unique_ptr<CmConnection> connection, Charge half_open);

  // For its connection.

  // Refuses the command unless the id is in a state that allows it.
  void Require(bool allowed) const;
  CmService& service() const { return service_; }
  const Binding& binding() const { return binding_; }
  const LocalAddress& local() const { return local_; }
  SocketAddress source() const { return Scoped(binding_.address); }
  SocketAddress destination() const { return Scoped(peer_.value()); }
  // That of the destination.
  uint64_t service_id() const {
    return Binding{.space = binding_.space, .address = destination()}.service_id();
  }
  uint8_t traffic_class() const { return path_.flow.traffic_class; }
  std::optional<uint8_t> ack_timeout() const { return ack_timeout_; }
  ibv_ah_attr AddressVectorOf(const wire::Flow& flow) const;
  rdma_ucm_event_resp NewEvent(uint32_t type, int status = 0) const;
  void Post(const rdma_ucm_event_resp& event);

  // The application has read one of this id's events. The library waits for that many
  // acknowledgements before it lets an id go.
  void OnReported(const rdma_ucm_event_resp& event);
  uint32_t events_reported() const { return events_reported_; }

 private:
  enum class State : uint8_t {
    kIdle,
    kBound,
    kListening,
    kResolving,
    kAddressResolved,
    kRouteResolved,
    kHasConnection,
    kDeviceRemoved
  };

  struct Multicast {
    Charge charge;
    Interface::Membership membership;
    uint32_t events_reported = 0;
  };

  CmConnection& connection() const;
  bool MayUse(const Device& device) const;
  SocketAddress Scoped(SocketAddress address) const;
  void FindPath();
  void CheckResolution();
  void FailResolution(int error);
  void NoteOutcome(uint32_t event);

  CmService& service_;
  CmChannel* channel_;
  const uint32_t number_;
  const bool datagram_;
  uint64_t user_handle_ = 0;
  bool announced_ = true;
  bool address_error_unread_ = false;
  uint32_t events_reported_ = 0;
  State state_ = State::kIdle;
  const char* outcome_ = nullptr;  // Of connecting, in a word.
  Charge charge_;
  Charge half_open_;  // A request's, until it has an outcome.

  Binding binding_;
  LocalAddress local_;  // Its device is null while the id is bound to a wildcard.
  std::optional<SocketAddress> peer_;
  roce::cm::Path path_;
  std::optional<uint8_t> ack_timeout_;  // If the application chose one.
  Time resolve_by_{};
  std::optional<NextHops::Waiter> resolving_;
  uint32_t backlog_ = 0;
  uint32_t unreported_requests_ = 0;
  absl::flat_hash_map<uint32_t, Multicast> joins_;
  std::unique_ptr<IwarpListener> iwarp_listener_;
  std::unique_ptr<CmConnection> connection_;
};

}  // namespace verbsd::daemon
