#include <algorithm>

#include "daemon/uverbs/attributes.h"
#include "daemon/uverbs/session.h"

namespace verbsd::daemon {

wire::Flow VerbsSession::ResolvePath(const ibv_ah_attr& address) {
  if (device_.is_iwarp()) Refuse(EOPNOTSUPP, "iWARP has no address handles");
  if (address.port_num != verbs::kPortNumber) Refuse(EINVAL, "the device has only port 1");
  if (!address.is_global) {
    Refuse(EINVAL,
           "RoCE needs a global route, and the address has none: give the program a GID "
           "index, as with `ibv_rc_pingpong -g 1` or perftest's `-x 1`");
  }
  const abi::AddressVector vector = abi::AddressVector::From(address.grh);
  const wire::IpAddress destination{vector.destination_gid};
  const std::optional<wire::Flow> flow = device_.state().FlowTo(vector);
  if (destination.is_unspecified()) Refuse(EINVAL, "the destination GID is zero");
  if (!flow) {
    Refuse(EINVAL, "GID ", address.grh.sgid_index, " is unused, or not of the same IP version as ",
           destination.ToString(), ": `ibv_devinfo -v` lists the GIDs");
  }
  device_.Reach(destination);
  return *flow;
}

// The shim keeps the address itself, and copies it into each request.
void VerbsSession::CreateAh(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_create_ah>();
  auto ah = std::make_shared<Ah>(Ah{pds_.Get(command.pd_handle)});
  ResolvePath(FromAbi(command.attr));
  exchange.Respond(ib_uverbs_create_ah_resp{.ah_handle = ahs_.Add(std::move(ah))});
  // The provider's own number for it. Given zero, it would search the kernel's neighbour table.
  exchange.Respond(std::array<uint32_t, 2>{1, 0});
}

void VerbsSession::DestroyAh(Exchange& exchange) {
  ahs_.Remove(exchange.Read<ib_uverbs_destroy_ah>().ah_handle);
}

void VerbsSession::AttachMcast(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_attach_mcast>();
  Qp& qp = *qps_.Get(command.qp_handle);
  const auto group = wire::IpAddress::FromGid(command.gid);
  if (qp.pair->spec().type != IBV_QPT_UD) Refuse(EINVAL, "only a UD QP can join a group");
  if (!group.is_multicast()) Refuse(EINVAL, group.ToString(), " is not a multicast address");
  if (qp.groups.contains(group)) return;

  Attachment attachment{peer_.Take(Resource::kMemberships), device_.Join(group)};
  const Pause pause(worker_);
  std::vector<datapath::Qp*>& members = context_->port().groups().at(group);
  if (members.size() == verbs::kMaxQpsPerGroup) Refuse(ENOMEM, "the group has too many QPs");
  members.push_back(&*qp.pair);
  qp.groups[group] = std::move(attachment);
}

void VerbsSession::DetachMcast(Exchange& exchange) {
  const auto command = exchange.Read<ib_uverbs_detach_mcast>();
  Qp& qp = *qps_.Get(command.qp_handle);
  const auto attachment = qp.groups.extract(wire::IpAddress::FromGid(command.gid));
  if (attachment.empty()) Refuse(EINVAL, "the QP is not attached to that group");
  const Pause pause(worker_);
  LeaveGroup(qp, attachment.key());
}

void VerbsSession::LeaveGroup(Qp& qp, const wire::IpAddress& group) {
  std::erase(context_->port().groups().at(group), &*qp.pair);
}

}  // namespace verbsd::daemon
