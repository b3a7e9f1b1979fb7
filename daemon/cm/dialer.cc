#include "daemon/cm/dialer.h"

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_listener.h"
#include "daemon/cm/service.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;

// A firewall may drop the query, so the port that was asked for is tried after this long. It is not
// tried at once, because on a host with a mapper it may belong to a TCP service.
constexpr Duration kMappersHeadStart = 10ms;
// If that port fails, a mapper has this long to name another.
constexpr Duration kMappersLastChance = 500ms;

}  // namespace

Dialer::Mapper Dialer::Shared::Recall(const wire::IpAddress& host) const {
  const auto found = hosts_.find(host);
  if (found == hosts_.end() || Now() >= found->second.second) return Mapper::kUnknown;
  return found->second.first;
}

// A host that has moved nothing is still asked after a failure. One with no mapper is not, so that
// is soon forgotten.
void Dialer::Shared::Remember(const wire::IpAddress& host, Mapper mapper) {
  constexpr size_t kMaxHosts = 16384;
  if (hosts_.size() == kMaxHosts) hosts_.clear();
  hosts_[host] = {mapper, Now() + (mapper == Mapper::kAbsent ? 5s : 60s)};
}

Dialer::Dialer(CmId& id, IwarpDevice& device, Shared& shared, iwarp::ConnectParams terms,
               std::function<void()> on_done)
    : id_(id),
      device_(device),
      shared_(shared),
      terms_(std::move(terms)),
      on_done_(std::move(on_done)),
      options_(device.options()),
      target_(id.destination()),
      is_remote_(device.reaches_other_hosts() && !id.service().IsLocal(target_)) {
  const Mapper mapper = shared_.Recall(target_.ip);
  may_ask_ = is_remote_ && device.uses_port_mapper() && mapper != Mapper::kAbsent;
  if (mapper == Mapper::kUnknown && AskMapper()) {
    GoOnAfter(kMappersHeadStart);
  } else {
    StartHandshake();
  }
}

Dialer::~Dialer() { AbandonHandshake(); }

// Returns whether an answer may yet come. A client that is short of descriptors goes without.
bool Dialer::AskMapper() {
  if (!std::exchange(may_ask_, false)) return query_.has_value();
  const Client& client = id_.channel().client();
  if (!client.WithinQuota(Resource::kDescriptors)) return false;
  try {
    query_.emplace(id_.service().loop(), id_.source(), target_,
                   [this](PortQuery::Answer answer) { OnAnswer(answer); });
    query_descriptor_ = client.ChargeFor(Resource::kDescriptors);
  } catch (const std::system_error& failure) {
    Log(Severity::kDebug, device_.name(), ": ", failure.what());
  }
  return query_.has_value();
}

// After a Reject the port is still tried, as in Linux: iwpmd knows only its kernel's listeners.
void Dialer::OnAnswer(PortQuery::Answer answer) {
  query_.reset();
  query_descriptor_ = {};
  if (!answer.has_mapper) shared_.Remember(target_.ip, Mapper::kAbsent);
  if (std::exchange(target_.port, answer.port) != answer.port) {
    device_.Count(PortCounter::kPortMapperRedirects);
    shared_.Remember(target_.ip, Mapper::kUnknown);
    AbandonHandshake();
    error_.reset();
    options_ = device_.options();
  }
  GoOn();
}

void Dialer::GoOnAfter(Duration patience) {
  patience_.emplace(id_.service().loop(), Now() + patience, [this] { GoOn(); });
}

void Dialer::GoOn() {
  patience_.reset();
  if (!error_) return handshake_ ? void() : StartHandshake();
  if (query_) shared_.Remember(target_.ip, Mapper::kAbsent);
  if (is_startup_error_) device_.Count(PortCounter::kMpaStartupErrors);
  std::exchange(on_done_, nullptr)();
}

// A failure here is reported as an event, and not as the result of rdma_connect.
void Dialer::StartHandshake() {
  try {
    handshake_ = std::make_unique<Handshake>(id_.service().loop(), OpenStream(), id_.source(),
                                             target_, options_, terms_, [this] { OnReply(); });
  } catch (const std::system_error& failure) {
    is_startup_error_ = false;
    OnFailure({failure.code().value(), failure.what()});
  }
}

std::unique_ptr<datapath::Stream> Dialer::OpenStream() const {
  CmService& service = id_.service();
  const SocketAddress from = id_.source(), to = target_;
  if (service.faults().Loses(id_.channel().client(), device_, to.ip)) {
    Refuse(EHOSTUNREACH, verbs::kInjectedFault);
  }
  const CmId* here = service.ports().FindListener(id_.service_id(), to.ip);
  if (here != nullptr && here->iwarp_listener() != nullptr && service.IsLocal(to)) {
    auto [ours, theirs] = MakeLocalStreams();
    if (here->iwarp_listener()->OnConnection({std::move(theirs), to, from})) return std::move(ours);
  }
  if (!device_.reaches_other_hosts()) Refuse(ECONNREFUSED, "no iWARP listener has port ", to.port);
  if (device_.own_tcp() != nullptr && !to.ip.is_loopback() && !service.HasDeviceAt(to)) {
    return device_.own_tcp()->Connect(from, to, id_.traffic_class());
  }
  return ConnectKernelTcp(from, to, {id_.traffic_class(), options_.timeout});
}

void Dialer::OnReply() {
  using Phase = iwarp::Startup::State;
  const Phase state = handshake_->startup().state();
  // A responder without enhanced MPA closes the connection, and we may then retry (RFC 6581 10).
  if (state == Phase::kClosed && handshake_->error() == ECONNRESET && options_.mpa_revision > 1) {
    device_.Count(PortCounter::kMpaFallbacks);
    options_.mpa_revision = 1;
    return StartHandshake();
  }
  if (state != Phase::kAccepted && state != Phase::kRejected) {
    is_startup_error_ = handshake_->error() != ECONNREFUSED;
    return OnFailure({handshake_->error(), handshake_->failure(), handshake_->DescribeWait()});
  }
  if (is_remote_ && target_.port == id_.destination().port) {
    shared_.Remember(target_.ip, Mapper::kMovedNothing);
  }
  std::exchange(on_done_, nullptr)();
}

void Dialer::OnFailure(Error error) {
  handshake_.reset();
  error_ = std::move(error);
  GoOnAfter(AskMapper() ? kMappersLastChance : 0ms);
}

void Dialer::AbandonHandshake() {
  if (handshake_ && is_remote_) shared_.abandoned.Adopt(std::move(handshake_));
  handshake_.reset();
}

}  // namespace verbsd::daemon
