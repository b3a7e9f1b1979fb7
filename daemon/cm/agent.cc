#include "daemon/cm/agent.h"

#include <absl/cleanup/cleanup.h>

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_connection.h"
#include "daemon/cm/roce_connection.h"
#include "daemon/cm/service.h"
#include "daemon/device/roce_device.h"
#include "datapath/os/posix.h"
#include "protocol/roce/cm/manager.h"
#include "protocol/verbs/qp_attributes.h"

namespace verbsd::daemon {
namespace {

// Joins the InfiniBand connection manager to a device's QP 1, and to the listeners.
class RoceAgent final : public CmAgent, private roce::cm::Manager::Host {
 public:
  RoceAgent(CmService& service, RoceDevice& device) : service_(service), device_(device) {
    device_.SetMadHandler([this](const datapath::ReceivedMad& received) {
      if (const Drop drop = manager_.Receive(Now(), received.flow, received.mad)) {
        OnDrop(received.flow.source, *drop);
      }
    });
  }
  ~RoceAgent() override { device_.SetMadHandler(nullptr); }

 private:
  bool has_path_records() const override { return true; }
  bool needs_tcp_port() const override { return false; }
  void Resolve(const SocketAddress&, const AddressPair& gids) override { device_.Reach(gids); }

  unsigned QpAttributes(const CmId& id, ibv_qp_attr& /*attributes*/) const override {
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
           (id.datagram() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  }

  std::unique_ptr<CmConnection> Connect(CmId& id, const roce::cm::Path& path,
                                        const rdma_ucm_conn_param& parameters) override {
    return std::make_unique<RoceConnection>(id, manager_, path, parameters);
  }

  void Send(const wire::Flow& flow, const wire::Mad& mad) override { device_.SendMad(flow, mad); }
  void WakeBy(Time deadline) override { timer_.ArmBy(deadline); }
  uint32_t Random() override { return verbsd::Random(); }
  ibv_mtu active_mtu() const override { return device_.active_mtu(); }

  // Tools that expect InfiniBand send MADs of other classes, so these are no warning.
  void OnDrop(const wire::IpAddress& sender, PortCounter reason) {
    device_.Count(reason);
    if (reason != PortCounter::kDropBadMad) return;
    device_.incidents().File({.kind = datapath::Incident::Kind::kDrops,
                              .cause = Cause::kStrayPackets,
                              .severity = Severity::kInfo,
                              .peer = sender,
                              .subject = "dropped a packet from " + sender.ToString(),
                              .event = std::string(NameOf(reason)),
                              .finding = "it is a MAD that the CM does not know"});
  }

  void OnInvalidRequest(const roce::cm::Connection& request, wire::RejectReason reason) override {
    datapath::Incident incident = IncidentFor(request, Cause::kIncompatible);
    const ibv_mtu mtu = request.path().mtu;
    if (reason == wire::RejectReason::kStaleConnection) {
      incident.finding = "the peer's QP had a connection already, which is now ended";
      incident.remedy = "have the peer connect again";
    } else if (reason == wire::RejectReason::kInvalidPathMtu && mtu > active_mtu() &&
               mtu <= IBV_MTU_4096) {
      device_.Count(PortCounter::kCmMtuRejects);
      incident.kind = datapath::Incident::Kind::kCall;  // The connection may yet succeed.
      incident.finding = absl::StrCat("it asks for a path MTU of ", verbs::MtuBytes(mtu),
                                      ", and the port's is ", verbs::MtuBytes(active_mtu()));
      incident.remedy =
          "verbsd tries again with that, but Linux does not, so give both interfaces one MTU";
    } else {
      incident.finding = "its transport type or path MTU is not one that RoCE has";
    }
    device_.incidents().File(std::move(incident));
  }

  static datapath::Incident IncidentFor(const roce::cm::Connection& request, Cause cause) {
    const wire::IpAddress& peer = request.path().flow.destination;
    return {.kind = datapath::Incident::Kind::kConnection,
            .cause = cause,
            .peer = peer,
            .subject = absl::StrCat("a connection from ", peer.ToString(), " to port ",
                                    static_cast<uint16_t>(request.service_id()))};
  }

  void OnTimer() {
    const absl::Cleanup rearm = [this] { timer_.ArmBy(manager_.deadline()); };
    manager_.OnTimer(Now());
  }

  Verdict OnRequest(roce::cm::Connection& connection) override {
    Bytes private_data = connection.peer_terms().private_data;
    const auto header = Take<wire::IpCmHeader>(private_data);
    const wire::Flow& flow = connection.path().flow;
    const LocalAddress local{&device_, header.Restore(header.destination), flow.source};
    const SocketAddress peer{header.Restore(header.source), header.source_port};

    // The header must agree with the packet, so that nobody can pose as a local process.
    const bool from_this_host = service_.HasDeviceAt({flow.destination});
    const auto agrees = [&](const wire::IpAddress& claimed, const wire::IpAddress& seen) {
      return claimed == seen || (claimed.is_loopback() && from_this_host);
    };
    if (!header.is_valid() || !agrees(local.ip, flow.source) ||
        !agrees(peer.ip, flow.destination)) {
      datapath::Incident incident = IncidentFor(connection, Cause::kIncompatible);
      incident.finding = "its IP CM header is invalid, or names other addresses than its packet";
      incident.remedy = "connect with librdmacm, and take any NAT off the path";
      device_.incidents().File(std::move(incident));
      return {};
    }

    CmId* listener = service_.ports().FindListener(connection.service_id(), local.ip);
    if (listener == nullptr) {
      device_.incidents().File(IncidentFor(connection, Cause::kNoListener));
      return {};
    }
    if (const std::optional<Verdict> refusal = TurnAway(*listener, connection, peer)) {
      return *refusal;
    }
    const Client& client = listener->channel().client();
    auto request = std::make_unique<RoceConnection>(connection);
    const Verdict verdict{.user = request.get()};
    listener->PostConnectRequest(local, peer, std::move(request),
                                 client.ChargeFor(Resource::kHalfOpen));
    return verdict;
  }

  // Returns nothing if the listener can take the request.
  std::optional<Verdict> TurnAway(const CmId& listener, const roce::cm::Connection& request,
                                  const SocketAddress& peer) {
    const auto report =
        std::bind_front(&CmId::ReportTurnedAway, &listener, std::ref(device_), peer);
    const Client& client = listener.channel().client();
    if (!listener.ListensOn(device_)) {
      report(Cause::kIncompatible, "the listener does not use this device", Severity::kWarning);
    } else if (listener.qp_type() != request.qp_type()) {
      report(Cause::kIncompatible, "the listener has another QP type", Severity::kWarning);
    } else if (service_.faults().Loses(client, device_, request.path().flow.destination,
                                       verbs::Direction::kIn)) {
      return Verdict{.busy = true};
    } else if (!listener.has_room()) {
      // The peer asks again, so nothing has failed yet.
      report(Cause::kNotAccepted, "the listener's backlog is full", Severity::kInfo);
      return Verdict{.busy = true};
    } else if (!client.WithinQuota(Resource::kCmIds) || !client.WithinQuota(Resource::kHalfOpen)) {
      report(Cause::kLimit, "", Severity::kWarning);
    } else {
      return std::nullopt;
    }
    return Verdict{};
  }

  CmService& service_;
  RoceDevice& device_;
  roce::cm::Manager manager_{*this, device_.guid()};
  EventLoop::Timeout timer_{service_.loop(), kNever, [this] { OnTimer(); }};
};

class IwarpAgent final : public CmAgent {
 public:
  IwarpAgent(CmService& service, IwarpDevice& device) : service_(service), device_(device) {}

 private:
  bool has_path_records() const override { return false; }
  bool needs_tcp_port() const override { return device_.reaches_other_hosts(); }
  // TCP finds its own routes and neighbours, so only a device that has no TCP can fail here.
  void Resolve(const SocketAddress& peer, const AddressPair& gids) override {
    if (!device_.reaches_other_hosts() && !service_.IsLocal(peer)) device_.Reach(gids);
  }

  // It is connecting, and not ibv_modify_qp, that takes an iWARP QP to RTS.
  unsigned QpAttributes(const CmId& /*id*/, ibv_qp_attr& attributes) const override {
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    return attributes.qp_state == IBV_QPS_RTS ? IBV_QP_PORT
                                              : IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  }

  std::unique_ptr<CmConnection> Connect(CmId& id, const roce::cm::Path& /*path*/,
                                        const rdma_ucm_conn_param& parameters) override {
    return std::make_unique<IwarpConnection>(id, device_, dialers_, parameters);
  }

  CmService& service_;
  IwarpDevice& device_;
  Dialer::Shared dialers_{service_.loop()};
};

}  // namespace

std::unique_ptr<CmAgent> CmAgent::For(CmService& service, Device& device) {
  if (auto* roce = dynamic_cast<RoceDevice*>(&device)) {
    return std::make_unique<RoceAgent>(service, *roce);
  }
  return std::make_unique<IwarpAgent>(service, dynamic_cast<IwarpDevice&>(device));
}

}  // namespace verbsd::daemon
