#include "daemon/net/port_mapper.h"

namespace verbsd::daemon {
namespace {

using wire::PortMapping;

// The interval between Requests starts at this, and doubles.
constexpr Duration kFirstQueryRetry = std::chrono::milliseconds(100);

// The extra byte shows that a datagram is too long.
using MapperBuffer = std::array<uint8_t, PortMapping::kMaxSize + 1>;

UniqueFd OpenUdp(const SocketAddress& address, int level, int option, int value) {
  UniqueFd udp(CheckCall(socket(FamilyOf(address.ip), SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                         "opening a UDP socket"));
  setsockopt(udp.get(), level, option, &value, sizeof value);
  const sockaddr_in6 any = address.ToSockaddr();
  CheckCall(bind(udp.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any),
            "binding UDP port " + std::to_string(address.port));
  return udp;
}

// One socket serves both families, if the kernel has IPv6.
UniqueFd OpenMapperPort() {
  try {
    return OpenUdp({{}, wire::kPortMapperPort}, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } catch (const std::system_error& failure) {
    if (failure.code().value() != EAFNOSUPPORT) throw;
    return OpenUdp({wire::IpAddress::FromV4({}), wire::kPortMapperPort}, IPPROTO_IP, IP_RECVERR, 0);
  }
}

// The socket is not connected, because iwpmd may answer from another of its host's addresses. It
// therefore has to ask for ICMP errors.
UniqueFd OpenQuerySocket(SocketAddress from) {
  from.port = 0;
  return from.ip.is_v4() ? OpenUdp(from, IPPROTO_IP, IP_RECVERR, 1)
                         : OpenUdp(from, IPPROTO_IPV6, IPV6_RECVERR, 1);
}

bool SendMapping(const UniqueFd& socket, const PortMapping& mapping, const sockaddr_in6& to) {
  const std::vector<uint8_t> datagram = wire::EmitPortMapping(mapping);
  return sendto(socket.get(), datagram.data(), datagram.size(), 0,
                reinterpret_cast<const sockaddr*>(&to), sizeof to) >= 0;
}

}  // namespace

PortMapper::PortMapper(EventLoop& loop, Host& host)
    : host_(host),
      socket_(OpenMapperPort()),
      watch_(loop, socket_.get(), EPOLLIN, [this] { Answer(); }) {}

// No state is kept: a peer that misses the answer asks again, and its Ack needs no action.
void PortMapper::Answer() {
  MapperBuffer buffer;
  sockaddr_in6 peer{};
  socklen_t size = sizeof peer;
  const ssize_t count = recvfrom(socket_.get(), buffer.data(), buffer.size(), 0,
                                 reinterpret_cast<sockaddr*>(&peer), &size);
  if (count < 0) return;
  std::optional<PortMapping> mapping = wire::ParsePortMapping(Bytes(buffer).first(count));
  if (!mapping) return host_.OnMalformed();
  if (mapping->type != PortMapping::Type::kRequest) return;
  const bool listens = host_.OnRequest({mapping->accepting, mapping->accepting_port});
  mapping->type = listens ? PortMapping::Type::kAccept : PortMapping::Type::kReject;
  SendMapping(socket_, *mapping, peer);
}

PortQuery::PortQuery(EventLoop& loop, const SocketAddress& from, const SocketAddress& to,
                     std::function<void(Answer)> on_answer)
    : mapper_{to.ip, wire::kPortMapperPort, to.scope},
      request_{.handle = Random<uint64_t>(),
               .connecting = from.ip,
               .accepting = to.ip,
               .connecting_port = from.port,
               .accepting_port = to.port},
      on_answer_(std::move(on_answer)),
      socket_(OpenQuerySocket(from)),
      watch_(loop, socket_.get(), EPOLLIN, [this] { Receive(); }),
      retry_(loop, kNever, [this] { SendRequest(); }) {
  CheckCall(SendRequest() ? 0 : -1, "asking a port mapper");
}

// Each Request has a new handle, because iwpmd takes a second to answer one that it has seen.
bool PortQuery::SendRequest() {
  constexpr uint64_t kMaxRequests = 8;
  PortMapping request = request_;
  request.handle += requests_sent_++;
  if (requests_sent_ < kMaxRequests) {
    retry_.ArmBy(Now() + kFirstQueryRetry * (1 << (requests_sent_ - 1)));
  }
  return SendMapping(socket_, request, mapper_.ToSockaddr());
}

// Only the random handle shows that an answer is genuine. Even so it can change only the port.
void PortQuery::Receive() {
  Answer answer{.has_mapper = !(watch_.ready_events() & EPOLLERR), .port = request_.accepting_port};
  if (answer.has_mapper) {
    MapperBuffer buffer;
    const ssize_t count =
        std::max<ssize_t>(recv(socket_.get(), buffer.data(), buffer.size(), 0), 0);
    std::optional<PortMapping> mapping = wire::ParsePortMapping(Bytes(buffer).first(count));
    if (!mapping || mapping->handle - request_.handle >= requests_sent_) return;
    if (mapping->type == PortMapping::Type::kAccept) {
      answer.port = mapping->accepting_port;
      mapping->type = PortMapping::Type::kAck;
      SendMapping(socket_, *mapping, mapper_.ToSockaddr());
    } else if (mapping->type != PortMapping::Type::kReject) {
      return;
    }
  }
  std::exchange(on_answer_, nullptr)(answer);
}

}  // namespace verbsd::daemon
