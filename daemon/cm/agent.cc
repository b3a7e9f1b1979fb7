#include "daemon/cm/agent.h"

#include <absl/cleanup/cleanup.h>

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_connection.h"
#include "daemon/cm/roce_connection.h"
#include "daemon/cm/service.h"
#include "daemon/device/roce_device.h"
#include "datapath/os/log.h"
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
        device_.Count(*drop);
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

  void OnMtuTooLarge(const roce::cm::Path& path) override {
    device_.Count(PortCounter::kCmMtuRejects);
    Log(Severity::kWarning, device_.name(), ": rejected a connection from ",
        path.flow.destination.ToString(), " with a path MTU of ", verbs::MtuBytes(path.mtu),
        ", since the port's is ", verbs::MtuBytes(active_mtu()),
        ": verbsd tries again with that, but Linux does not, so give both interfaces one MTU");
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
      return {};
    }

    CmId* listener = service_.ports().FindListener(connection.service_id(), local.ip);
    if (listener == nullptr || listener->qp_type() != connection.qp_type() ||
        !listener->ListensOn(device_)) {
      return {};
    }
    const Client& client = listener->channel().client();
    if (!listener->has_room() ||
        service_.faults().Loses(client, device_, flow.destination, verbs::Direction::kIn)) {
      return {.busy = true};
    }
    if (!client.WithinQuota(Resource::kCmIds) || !client.WithinQuota(Resource::kHalfOpen)) {
      return {};
    }
    auto request = std::make_unique<RoceConnection>(connection);
    const Verdict verdict{.user = request.get()};
    listener->PostConnectRequest(local, peer, std::move(request),
                                 client.ChargeFor(Resource::kHalfOpen));
    return verdict;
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
