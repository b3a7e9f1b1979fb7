#include "daemon/nldev/session.h"

#include <sys/socket.h>

#include "datapath/os/log.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::daemon::nldev {

NetlinkSession::NetlinkSession(EventLoop& loop, DeviceTable& devices, Lister list, Client client,
                               Exchange& exchange)
    : loop_(loop),
      devices_(devices),
      list_(std::move(list)),
      client_(std::move(client)),
      visible_devices_(exchange.body.begin(), exchange.body.end()) {
  std::array<int, 2> ends{};
  CheckCall(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()),
            "creating a netlink socket");
  socket_ = UniqueFd(ends[0]);
  exchange.owned_fds.emplace_back(ends[1]);
  // Descriptors that the client sent this way would pass no DescriptorScreen.
  shutdown(socket_.get(), SHUT_RD);
}

// As in Linux, a command's failure is an answer, and the sending of the request succeeds.
void NetlinkSession::Handle(Exchange& exchange) {
  if (exchange.request.call != abi::Call::kNetlink) Refuse(EINVAL, "it is not for netlink");
  const Request request(exchange.body);
  Flush();
  if (!unsent_.empty()) Refuse(EBUSY, "the program has not read the last answer");
  int error = 0;
  std::string reason;
  try {
    Dispatch(request);
  } catch (const std::system_error& refusal) {
    error = refusal.code().value();
    reason = refusal.what();
    Log(Severity::kDebug, "pid ", client_.pid, ": RDMA netlink: ", reason);
    memory_.Add(-std::ssize(unsent_) * ssize_t{Message::kMaxSize});
    unsent_.clear();
  }
  QueueVerdict(request, error, reason);
  Flush();
}

void NetlinkSession::Dispatch(const Request& request) {
  const uint16_t type = request.header().nlmsg_type;
  if (RDMA_NL_GET_CLIENT(type) != RDMA_NL_NLDEV) {
    Refuse(EOPNOTSUPP, "verbsd serves only the device commands of RDMA netlink");
  }
  switch (RDMA_NL_GET_OP(type)) {
    case RDMA_NLDEV_CMD_GET:
      return GetDevice(request);
    case RDMA_NLDEV_CMD_PORT_GET:
      return GetPort(request);
    case RDMA_NLDEV_CMD_GET_CHARDEV:
      return GetCharacterDevice(request);
    case RDMA_NLDEV_CMD_SYS_GET:
      return GetSystem(request);
    case RDMA_NLDEV_CMD_STAT_GET:
      return GetStatistics(request);
    case RDMA_NLDEV_CMD_NEWLINK:
      return NewLink(request);
    case RDMA_NLDEV_CMD_DELLINK:
      return DeleteLink(request);
    case RDMA_NLDEV_CMD_RES_GET:
      return GetResourceSummary(request);
    default:
      return GetResources(request);
  }
}

Device& NetlinkSession::DeviceOf(const Request& request) const {
  const uint32_t index = request.Number(RDMA_NLDEV_ATTR_DEV_INDEX);
  const auto found = std::ranges::find(devices_.all(), index, &Device::index);
  if (found == devices_.all().end() || !abi::IsVisible(visible_devices_, (*found)->name())) {
    Refuse(EINVAL, "no device has index ", index);
  }
  if (request.Has(RDMA_NLDEV_ATTR_PORT_INDEX) &&
      request.Number(RDMA_NLDEV_ATTR_PORT_INDEX) != verbs::kPortNumber) {
    Refuse(EINVAL, "the device has only port 1");
  }
  return **found;
}

void NetlinkSession::ForEachDevice(const Request& request,
                                   absl::FunctionRef<void(Device&)> visit) const {
  if (!request.is_dump() || request.Has(RDMA_NLDEV_ATTR_DEV_INDEX)) return visit(DeviceOf(request));
  for (const auto& device : devices_.all()) {
    if (abi::IsVisible(visible_devices_, device->name())) visit(*device);
  }
}

Message NetlinkSession::AnswerTo(const Request& request) {
  return {request.header(), request.header().nlmsg_type,
          static_cast<uint16_t>(request.is_dump() ? NLM_F_MULTI : 0)};
}

Message NetlinkSession::AnswerAbout(const Request& request, const Device& device) {
  Message answer = AnswerTo(request);
  answer.Put(RDMA_NLDEV_ATTR_DEV_INDEX, device.index());
  answer.Put(RDMA_NLDEV_ATTR_DEV_NAME, device.name());
  return answer;
}

void NetlinkSession::Queue(const Message& message) {
  if (unsent_.empty() || unsent_.back().size() + message.bytes().size() > Message::kMaxSize) {
    memory_.Add(Message::kMaxSize);
    unsent_.emplace_back();
  }
  Append(unsent_.back(), message.bytes());
}

// A dump ends with NLMSG_DONE. Any other success is acknowledged only on request (netlink(7)).
void NetlinkSession::QueueVerdict(const Request& request, int error, const std::string& reason) {
  if (error == 0 && request.is_dump()) {
    Message done(request.header(), NLMSG_DONE, NLM_F_MULTI);
    done.Append(AsBytes(error));
    Queue(done);
  } else if (error != 0 || (request.header().nlmsg_flags & NLM_F_ACK)) {
    Message verdict(request.header(), NLMSG_ERROR, NLM_F_CAPPED | NLM_F_ACK_TLVS);
    verdict.Append(AsBytes(nlmsgerr{-error, request.header()}));
    if (error != 0) verdict.Put(NLMSGERR_ATTR_MSG, reason.substr(0, Message::kMaxSize / 2));
    Queue(verdict);
  }
}

// What cannot be sent because the program has closed its end is dropped.
void NetlinkSession::Flush() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    const std::vector<uint8_t>& datagram = unsent_.front();
    if (send(socket_.get(), datagram.data(), datagram.size(), MSG_DONTWAIT | MSG_NOSIGNAL) < 0 &&
        errno == EAGAIN) {
      if (!writable_) writable_.emplace(loop_, socket_.get(), EPOLLOUT, [this] { Flush(); });
      return;
    }
    memory_.Add(-ssize_t{Message::kMaxSize});
  }
  writable_.reset();
}

}  // namespace verbsd::daemon::nldev
