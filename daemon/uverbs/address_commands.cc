
#include "daemon/uverbs/attributes.h"
#include "daemon/uverbs/session.h"
#include "datapath/os/log.h"
#include "datapath/roce/roce_qp.h"

namespace verbsd::daemon {
namespace {

// perftest's default group, which was chosen for InfiniBand, has this scope (RFC 4291 2.7).
bool HasInterfaceScope(const wire::IpAddress& group) {
  return !group.is_v4() && (group.bytes[1] & 0xf) == 1;
}

}  // namespace

// As in Linux, a next hop that does not answer fails the command, so that the program can choose
// another GID. The kernel's second probe leaves after a second.
wire::Flow VerbsSession::ResolvePath(const ibv_ah_attr& address) {
  constexpr Duration kPatience = std::chrono::milliseconds(1500);
  const Time deadline = std::exchange(next_hop_deadline_, {}).value_or(Now() + kPatience);
  const wire::Flow flow = device_.ResolvePath(address);
  if (device_.NextHopStatus(AddressPair::Of(flow)) == NextHops::Status::kResolved) return flow;
  if (Now() >= deadline) {
    Refuse(ETIMEDOUT, "the next hop to ", flow.destination.ToString(), " does not answer on ",
           device_.interface().name());
  }
  next_hop_deadline_ = deadline;
  Refuse(abi::kAskAgain, "the next hop is being resolved");
}

// The shim keeps the address vector itself, and copies it into each WR.
void VerbsSession::CreateAh(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_create_ah>();
  auto ah = std::make_shared<Ah>(Ah{pds_.Get(command.pd_handle)});
  if (!device_.capabilities().has_ud()) Refuse(EOPNOTSUPP, "iWARP has no address handles");
  ResolvePath(FromAbi(command.attr));
  exchange.Respond(ib_uverbs_create_ah_resp{.ah_handle = ahs_.Add(std::move(ah))});
  // This is the rxe provider's AH number. Given zero, it would search the neighbour table.
  exchange.Respond(std::array<uint32_t, 2>{1, 0});
}

void VerbsSession::DestroyAh(Exchange& exchange) {
  ahs_.Remove(exchange.Read<ib_uverbs_destroy_ah>().ah_handle);
}

void VerbsSession::AttachMcast(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_attach_mcast>();
  Qp& qp = *qps_.Get(command.qp_handle);
  const auto group = wire::IpAddress::FromGid(command.gid);
  auto* pair = dynamic_cast<datapath::RoceQp*>(&qp.pair.Get(Pause(worker_)));
  if (pair == nullptr || pair->spec().type != IBV_QPT_UD) {
    Refuse(EINVAL, "only a UD QP can join a group");
  }
  if (!group.is_multicast()) Refuse(EINVAL, group.ToString(), " is not a multicast address");
  if (qp.groups.contains(group)) return;
  if (HasInterfaceScope(group)) {
    Log(Severity::kWarning, name_, ": ", group.ToString(),
        " is an interface-local group, which needs an IPv6 GID and which the socket link keeps on "
        "this host: give perftest's -g another, with `-M 0:0:0:0:0:0:0:0:0:0:255:255:239:1:1:1`");
  }

  Attachment attachment{client_.ChargeFor(Resource::kMemberships), device_.interface().Join(group)};
  const Pause pause(worker_);
  std::vector<datapath::RoceQp*>& members = pair->port().MembersOf(group);
  if (members.size() == verbs::kMaxQpsPerGroup) Refuse(ENOMEM, "the group has too many QPs");
  members.push_back(pair);
  qp.groups[group] = std::move(attachment);
}

void VerbsSession::DetachMcast(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_detach_mcast>();
  Qp& qp = *qps_.Get(command.qp_handle);
  const auto attachment = qp.groups.extract(wire::IpAddress::FromGid(command.gid));
  if (attachment.empty()) Refuse(EINVAL, "the QP is not attached to that group");
  LeaveGroup(Pause(worker_), qp, attachment.key());
}

void VerbsSession::LeaveGroup(const Pause& pause, Qp& qp, const wire::IpAddress& group) {
  auto& pair = dynamic_cast<datapath::RoceQp&>(qp.pair.Get(pause));
  pair.port().Detach(pair, group);
}

}  // namespace verbsd::daemon
