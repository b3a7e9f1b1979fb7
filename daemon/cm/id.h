#pragma once

#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <memory>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "daemon/cm/connection.h"
#include "daemon/cm/port_space.h"
#include "daemon/cm/route.h"
#include "daemon/control/session.h"
#include "daemon/device/device.h"

namespace verbsd::daemon {

class CmChannel;
class CmService;
class IwarpListener;

// An address of this host, and the GID that stands for it on a device. They differ only for
// loopback addresses, which any device can carry.
struct LocalAddress {
  Device* device = nullptr;
  wire::IpAddress ip;
  wire::IpAddress gid;
};

// An rdma_cm_id, the RDMA CM's equivalent of a socket. A command in the wrong state gets EINVAL.
class CmId {
 public:
  CmId(CmService& service, CmChannel& channel, uint32_t number, uint16_t space,
       ibv_qp_type qp_type);
  ~CmId();

  uint32_t number() const { return number_; }
  ibv_qp_type qp_type() const { return qp_type_; }
  bool datagram() const { return qp_type_ == IBV_QPT_UD; }
  bool is_removed() const { return state_ == State::kDeviceRemoved; }
  CmChannel& channel() const { return *channel_; }
  void MoveTo(CmChannel& channel) { channel_ = &channel; }
  // Sets librdmacm's `uid`, which events carry. A request's id gets no events until it has one.
  void SetUserHandle(uint64_t handle) { user_handle_ = handle; }
  // Sets what the next REQ or REP carries.
  void SetEce(const rdma_ucm_ece& ece) { ece_ = {ece.vendor_id, ece.attr_mod}; }

  Row Describe() const;

  // Each of these serves the rdma_* call of the same name, or the one that is noted.
  void SetOption(uint32_t name, Bytes value);
  void SetPath(Bytes records);              // RDMA_OPTION_IB_PATH
  void Bind(const SocketAddress& address);  // rdma_bind_addr
  void BindToInfiniBand();                  // The same, with the wildcard of AF_IB.
  void Listen(uint32_t backlog);
  void ResolveAddr(const std::optional<SocketAddress>& source, SocketAddress destination,
                   Duration timeout);
  void ResolveRoute();
  void Connect(const rdma_ucm_conn_param& parameters);
  void Accept(const rdma_ucm_conn_param& parameters);
  void Reject(uint8_t reason, Bytes private_data);
  // Sends the WRs that are posted on its QP, or refuses with abi::kAskAgain during a stall.
  void CatchUp();
  void Disconnect();
  void Notify(uint32_t event);
  void WriteEvent(uint32_t type, uint32_t status, uint64_t argument);  // rdma_write_cm_event
  [[noreturn]] void ResolveIbService() const;  // rdma_resolve_addrinfo, with RAI_SA
  CmRoute Route() const;
  ib_uverbs_qp_attr QpAttributes(uint32_t state) const;  // rdma_init_qp_attr

  void JoinMulticast(uint32_t number, uint64_t user_handle, const SocketAddress& group,
                     bool send_only);
  // Returns how many of the membership's events the application has read.
  uint32_t LeaveMulticast(uint32_t number);

  void OnQpDisconnected();
  // Releases the device and posts DEVICE_REMOVAL. The id can then only be destroyed.
  void OnDeviceRemoval();

  // The application may not use a request's id until it has read the CONNECT_REQUEST.
  bool is_reported() const { return reported_; }
  void MarkReported() { reported_ = true; }

  // These are for a listening id.
  bool is_listening() const { return binding_.listening; }
  bool ListensOn(const Device& device) const;
  bool has_room() const;
  IwarpListener* iwarp_listener() const { return iwarp_listener_.get(); }
  // A request has left the backlog, which makes room for another.
  void OnRequestDequeued();
  // Creates an id for an incoming connection, and posts its CONNECT_REQUEST.
  void PostConnectRequest(const LocalAddress& local, const SocketAddress& peer,
                          std::unique_ptr<CmConnection> connection, Charge half_open);

  // These are for its CmConnection. Require refuses the command as being in the wrong state.
  void Require(bool allowed) const;
  CmService& service() const { return service_; }
  const Binding& binding() const { return binding_; }
  const LocalAddress& local() const { return local_; }
  SocketAddress source() const { return WithScope(binding_.address); }
  SocketAddress destination() const { return WithScope(peer_.value()); }
  // Returns the service ID of the destination's port.
  uint64_t service_id() const {
    return Binding{.space = binding_.space, .address = destination()}.service_id();
  }
  uint8_t traffic_class() const { return path_.flow.traffic_class; }
  const roce::cm::Ece& ece() const { return ece_; }
  std::optional<uint8_t> ack_timeout() const { return ack_timeout_; }
  ibv_ah_attr AddressVectorOf(const wire::Flow& flow) const;
  rdma_ucm_event_resp NewEvent(uint32_t type, int status = 0) const;
  void Post(const rdma_ucm_event_resp& event);

  // These tell the log and `verbsctl doctor` why a connection fails. See id_incidents.cc.
  datapath::Incident NewIncident(Cause cause, std::string finding = "") const;
  void Report(datapath::Incident incident) const;
  // With no `finding`, it is the peer's program that has rejected.
  void ReportRejection(std::string finding = "") const;
  // rdma_connect or rdma_accept has failed at once.
  void ReportRefusal(const char* call, const std::system_error& refusal) const;
  // Returns whether the connection has taken so long that a timeout may be why an end gives up.
  bool is_overdue() const;
  void ReportTimeout(const Evidence& evidence) const;
  // A listener has given a request no id.
  void ReportTurnedAway(Device& device, const SocketAddress& peer, Cause cause,
                        std::string finding = "", Severity severity = Severity::kWarning) const;

  // The application has read one of this id's events, which rdma_destroy_id will wait for.
  void OnEventRead(const rdma_ucm_event_resp& event);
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
    kDeviceRemoved,
    kBoundToInfiniBand
  };

  struct Multicast {
    Charge charge;
    Interface::Membership membership;  // A member that only sends has none.
    uint32_t events_reported = 0;
  };

  CmConnection& connection() const;
  bool MayUse(const Device& device) const;
  SocketAddress WithScope(SocketAddress address) const;
  void ExplainUnheardTransport() const;
  void ChoosePath();
  void CheckResolution();
  void FailResolution(int error);
  void RecordConnectionState(uint32_t event);
  void WatchForAnswer();
  void ReportAbandoned() const;
  void Investigate(datapath::Inquiry::Purpose purpose, const char* event, Evidence evidence) const;
  void ReportUnresolved(Cause cause, std::string finding) const;

  CmService& service_;
  CmChannel* channel_;
  const uint32_t number_;
  const ibv_qp_type qp_type_;
  uint64_t user_handle_ = 0;
  bool reported_ = true;
  bool is_passive_ = false;
  bool address_error_unread_ = false;
  Charge written_events_;  // The memory of those that are unread.
  uint32_t events_reported_ = 0;
  State state_ = State::kIdle;
  const char* connection_state_ = nullptr;  // For `verbsctl res`; null while connecting.
  Charge charge_;
  Charge half_open_;  // Held by an incoming request until it succeeds or fails.

  Binding binding_;
  LocalAddress local_;  // Its device is null while the id is bound to a wildcard.
  std::optional<SocketAddress> peer_;
  roce::cm::Path path_;
  std::optional<uint8_t> ack_timeout_;  // RDMA_OPTION_ID_ACK_TIMEOUT
  bool afonly_chosen_ = false;          // By RDMA_OPTION_ID_AFONLY.
  roce::cm::Ece ece_;
  Time resolve_deadline_{};
  std::optional<NextHops::Waiter> resolving_;
  Time connecting_since_{};
  std::optional<EventLoop::Timeout> overdue_;
  uint32_t backlog_ = 0;
  uint32_t unreported_requests_ = 0;
  absl::flat_hash_map<uint32_t, Multicast> joins_;
  std::unique_ptr<IwarpListener> iwarp_listener_;
  std::unique_ptr<CmConnection> connection_;
};

}  // namespace verbsd::daemon
