#include "daemon/diagnosis/peer_probe.h"

#include <algorithm>

#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 10ms;
// By then the peer may send another ICMP error, and TCP has sent its SYN again.
constexpr Duration kPortPatience = 2200ms;
// A thorough probe also waits for ARP to give up.
constexpr Duration kThoroughPortPatience = 3500ms;
constexpr Duration kLateReplyPatience = 300ms;
constexpr uint16_t kTraceroutePort = 33434;

}  // namespace

bool ProbePort::ConsumeReply(const wire::IpAddress& host, const wire::Mad& mad) {
  return std::ranges::any_of(probes, [&](PeerProbe& probe) { return probe.OnMad(host, mad); });
}

// Without a socket, as for a GID that is no address of the kernel's, RoCE alone is tried.
PeerProbe::PeerProbe(EventLoop& loop, const Spec& spec, ProbePort* port,
                     std::function<void()> on_done)
    : loop_(loop), spec_(spec), port_(port), on_done_(std::move(on_done)) {
  facts_.tried_roce = port != nullptr;
  if (port != nullptr) {
    facts_.roce_requests = spec.is_thorough ? 40 : 8;
    port->probes.push_back(*this);
  }
  try {
    udp_.emplace(loop, spec.source, spec.peer, spec.interface,
                 std::bind_front(&PeerProbe::OnUdpError, this));
  } catch (const std::system_error& failure) {
    Log(Severity::kDebug, failure.what());
  }
}

void PeerProbe::OnTick() {
  const Time now = Now();
  if (!search_ && !HasTriedPorts(now)) {
    timer_.ArmBy(now + kTick);
    return TryPorts(now);
  }
  const bool is_up = facts_.roce == PortReply::kOpen ||
                     (facts_.tcp_is_answered() && (!facts_.tried_roce || spec_.is_thorough));
  if (!search_ && udp_ && is_up && spec_.size != 0) search_.emplace(spec_.size, spec_.is_thorough);
  search_ ? SendSizes() : Finish();
}

// Each packet to a closed port uses up one of the peer's ICMP errors, so the kernel socket, which
// can read them, sends first.
void PeerProbe::TryPorts(Time now) {
  constexpr uint32_t kTicksPerKnock = 5, kTicksPerRetry = 25, kTicksBeforeTcp = 10;
  const uint32_t tick = ticks_++;
  const bool is_open = facts_.roce == PortReply::kOpen;
  if (!has_tried_tcp_ &&
      (port_ == nullptr || spec_.is_thorough || (!is_open && tick >= kTicksBeforeTcp))) {
    ConnectTcp();
  }
  if (port_ == nullptr) return;
  if (udp_ && facts_.roce == PortReply::kNone && tick % kTicksPerKnock == 0) {
    udp_->Send(wire::kRocePort, roce::PathProbe::kKnock);
  }
  if (tick >= facts_.roce_requests && (is_open || tick % kTicksPerRetry != 0)) return;
  port_->send({.source = spec_.source.ip,
               .destination = spec_.peer.ip,
               .source_port = wire::EntropyPort(Random() & 0xfffff),
               .hop_limit = wire::kDefaultHopLimit},
              requests_.Request(static_cast<uint8_t>(requested_at_.size())));
  requested_at_.push_back(now);
}

bool PeerProbe::HasTriedPorts(Time now) const {
  if (now - started_ >= (spec_.is_thorough ? kThoroughPortPatience : kPortPatience)) return true;
  const bool awaits_tcp = !has_tried_tcp_ || tcp_watch_;
  if (port_ == nullptr) return !awaits_tcp;
  if (spec_.is_thorough && awaits_tcp) return false;
  if (facts_.roce != PortReply::kOpen) return facts_.roce != PortReply::kNone;
  return facts_.roce_replies == facts_.roce_requests ||
         (ticks_ >= facts_.roce_requests &&
          now - requested_at_.back() > facts_.round_trip + kLateReplyPatience);
}

bool PeerProbe::OnMad(const wire::IpAddress& host, const wire::Mad& mad) {
  const std::optional<uint8_t> number = requests_.Match(mad);
  if (!number || host != spec_.peer.ip || *number >= requested_at_.size()) return false;
  if (is_done() || replies_[*number]) return true;
  const Duration round_trip = Now() - requested_at_[*number];
  facts_.round_trip = replies_.any() ? std::min(facts_.round_trip, round_trip) : round_trip;
  replies_.set(*number);
  facts_.roce = PortReply::kOpen;
  if (*number < facts_.roce_requests) ++facts_.roce_replies;
  return true;
}

void PeerProbe::OnUdpError(const IcmpError& error) {
  if (error.port == wire::kRocePort) {
    const bool applies = error.reply != PortReply::kBlockedHere || port_->is_kernel_socket;
    if (applies && facts_.roce == PortReply::kNone) facts_.roce = error.reply;
    return;
  }
  if (!search_ || error.sender != spec_.peer.ip || error.reply == PortReply::kNone ||
      !error.first_word) {
    return;
  }
  search_->OnArrived(*error.first_word);
  if (search_->is_settled()) timer_.ArmBy(Now());
}

void PeerProbe::ConnectTcp() {
  has_tried_tcp_ = true;
  tcp_ = UniqueFd(socket(FamilyOf(spec_.peer.ip), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const sockaddr_in6 from = SocketAddress{spec_.source.ip, 0, spec_.source.scope}.ToSockaddr();
  const sockaddr_in6 to = spec_.peer.ToSockaddr();
  setsockopt(tcp_.get(), SOL_SOCKET, SO_BINDTOIFINDEX, &spec_.interface, sizeof spec_.interface);
  if (bind(tcp_.get(), reinterpret_cast<const sockaddr*>(&from), sizeof from) != 0) {
    facts_.tcp = PortReply::kUntried;
    return;
  }
  QueueIcmpErrors(tcp_, spec_.peer.ip);
  if (connect(tcp_.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) != 0 &&
      errno != EINPROGRESS) {
    return OnTcpResult(errno);
  }
  tcp_watch_.emplace(loop_, tcp_.get(), EPOLLOUT, [this] {
    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(tcp_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    OnTcpResult(error);
  });
}

// TCP has one errno for a host that is down and for a filter, so the ICMP error decides. A siw
// listener closes its own socket if a connection ends before siw has accepted it, so ours waits.
void PeerProbe::OnTcpResult(int error) {
  tcp_watch_.reset();
  if (error == 0) {
    facts_.tcp = PortReply::kOpen;
    keeps_tcp_until_ = Now() + 1s;
  } else if (const std::optional<IcmpError> icmp = TakeIcmpError(tcp_)) {
    facts_.tcp = icmp->reply;
  } else {
    facts_.tcp = error == ECONNREFUSED ? PortReply::kRefused : PortReply::kUnreachable;
  }
}

// Each datagram starts with its own size, which the ICMP error quotes.
void PeerProbe::SendSizes() {
  const std::vector<uint32_t> sizes = search_->NextRound();
  if (sizes.empty()) {
    if (search_->is_settled() || std::exchange(is_lingering_, true)) return Finish();
    return timer_.ArmBy(Now() + facts_.round_trip + kLateReplyPatience);
  }
  timer_.ArmBy(Now() + search_->round_time());
  for (const uint32_t size : sizes) {
    std::vector<uint8_t> payload;
    Append(payload, AsBytes(size));
    payload.resize(size - udp_->header_size());
    udp_->Send(kTraceroutePort, payload);
  }
}

void PeerProbe::Finish() {
  if (Now() < keeps_tcp_until_) return timer_.ArmBy(keeps_tcp_until_);
  if (search_) facts_.sizes = search_->result();
  udp_.reset();
  tcp_watch_.reset();
  tcp_ = {};
  std::exchange(on_done_, nullptr)();
}

}  // namespace verbsd::daemon
