#include <nlohmann/json.hpp>

#include "daemon/net/port_mapper.h"
#include "daemon/observe/report.h"
#include "datapath/incident/causes.h"

namespace verbsd::daemon {
namespace {

const char* NameOf(PortReply reply) {
  static constexpr std::array kNames{"none",        "open",    "refused", "prohibited",
                                     "unreachable", "untried", "blocked"};
  return kNames.at(static_cast<size_t>(reply));
}

// One run of `verbsctl doctor --peer`. It asks the peer's port mapper first, as a connection would.
class ProbeSession final : public Session {
 public:
  ProbeSession(Device& device, const wire::IpAddress& source, SocketAddress peer,
               const Client& client)
      : device_(device),
        descriptors_(client.ChargeFor(Resource::kDescriptors, 2)),
        // Only a few may run at once, like captures, since each sends packets for some seconds.
        permit_(client.ChargeFor(Resource::kCaptures)) {
    Interface& interface = device.interface();
    peer.scope = static_cast<uint32_t>(interface.index());
    if (peer.port == 0) peer.port = wire::kRocePort;
    spec_ = {.source = {source, 0, peer.scope},
             .peer = peer,
             .interface = interface.index(),
             .size = std::min<uint32_t>(interface.state().mtu, UINT16_MAX),
             .is_thorough = true};
    if (device.investigator().roce() != nullptr) device.Reach({source, peer.ip});
    try {
      query_.emplace(loop(), spec_.source, peer, [this](PortQuery::Answer answer) {
        has_mapper_ = answer.has_mapper;
        spec_.peer.port = answer.port;
        StartProbe();
      });
    } catch (const std::system_error&) {
      StartProbe();
    }
  }

  // The reply is empty until the probe is done.
  void Handle(Exchange& exchange) override {
    if (!probe_ || !probe_->is_done()) return;
    const std::string report = Describe(probe_->facts()).dump();
    exchange.response.assign(report.begin(), report.end());
  }
  void CountObjects(ObjectCounts&) const override {}
  bool DependsOn(uint16_t device) const override { return device == device_.id(); }

 private:
  static constexpr Duration kMapperPatience = std::chrono::milliseconds(500);

  EventLoop& loop() const { return device_.interface().host().loop; }

  void StartProbe() {
    query_.reset();
    if (!probe_) probe_.emplace(loop(), spec_, device_.investigator().roce(), [] {});
  }

  nlohmann::json Describe(const PathFacts& facts) const {
    nlohmann::json report{{"device", device_.id()},
                          {"mtu", spec_.size},
                          {"longest_passed", facts.sizes.longest_passed},
                          {"shortest_lost", facts.sizes.shortest_lost},
                          {"has_mapper", has_mapper_},
                          {"tcp", NameOf(facts.tcp)},
                          {"tcp_port", spec_.peer.port}};
    if (!facts.tried_roce) return report;
    report["roce"] = {{"requests", facts.roce_requests},
                      {"replies", facts.roce_replies},
                      {"round_trip_us", facts.round_trip / std::chrono::microseconds(1)}};
    if (facts.roce == PortReply::kOpen) return report;
    const datapath::CauseText text = datapath::TextOf(Diagnose({}, facts));
    report["roce"].update({{"cause", text.name},
                           {"finding", text.finding},
                           {"remedy", text.RemedyFor(spec_.peer.ip)}});
    return report;
  }

  Device& device_;
  Charge descriptors_, permit_;
  PeerProbe::Spec spec_;
  bool has_mapper_ = false;
  std::optional<PortQuery> query_;
  EventLoop::Timeout mapper_timeout_{loop(), Now() + kMapperPatience, [this] { StartProbe(); }};
  std::optional<PeerProbe> probe_;
};

}  // namespace

std::unique_ptr<Session> StartProbe(Device& device, const wire::IpAddress& source,
                                    const SocketAddress& peer, const Client& client) {
  return std::make_unique<ProbeSession>(device, source, peer, client);
}

}  // namespace verbsd::daemon
