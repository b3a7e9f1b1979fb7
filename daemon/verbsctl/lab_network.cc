#include "daemon/verbsctl/lab_network.h"

#include <net/if.h>
#include <netlink/route/addr.h>
#include <netlink/route/link.h>
#include <netlink/route/link/bridge.h>
#include <netlink/route/link/veth.h>
#include <unistd.h>

#include <fstream>
#include <stdexcept>

namespace verbsd::verbsctl {
namespace {

constexpr const char* kBridge = "switch";

using Link = std::unique_ptr<rtnl_link, decltype(&rtnl_link_put)>;

void CheckNetlink(int result, const std::string& doing) {
  if (result < 0) throw std::runtime_error(doing + ": " + nl_geterror(result));
}

// Also prepares the namespace: in a lab no IPv6 address is a duplicate, so none need wait.
std::shared_ptr<nl_sock> EnterNetwork() {
  std::ofstream("/proc/sys/net/ipv6/conf/default/accept_dad") << 0;
  std::shared_ptr<nl_sock> socket(nl_socket_alloc(), nl_socket_free);
  CheckNetlink(nl_connect(socket.get(), NETLINK_ROUTE), "opening netlink");
  return socket;
}

Link FindLink(nl_sock* socket, const std::string& name) {
  rtnl_link* link = nullptr;
  CheckNetlink(rtnl_link_get_kernel(socket, 0, name.c_str(), &link), "finding " + name);
  return {link, rtnl_link_put};
}

void BringUp(nl_sock* socket, const std::string& name) {
  const Link change(rtnl_link_alloc(), rtnl_link_put);
  rtnl_link_set_flags(change.get(), IFF_UP);
  CheckNetlink(rtnl_link_change(socket, FindLink(socket, name).get(), change.get(), 0),
               "bringing up " + name);
}

void Configure(nl_sock* socket, const std::string& name, unsigned number) {
  const std::string doing = "giving " + name + " its address";
  nl_addr* parsed = nullptr;
  CheckNetlink(nl_addr_parse((LabSwitch::AddressOf(number) + "/24").c_str(), AF_INET, &parsed),
               doing);
  const std::unique_ptr<nl_addr, decltype(&nl_addr_put)> local(parsed, nl_addr_put);
  const std::unique_ptr<rtnl_addr, decltype(&rtnl_addr_put)> address(rtnl_addr_alloc(),
                                                                     rtnl_addr_put);
  rtnl_addr_set_ifindex(address.get(), rtnl_link_get_ifindex(FindLink(socket, name).get()));
  rtnl_addr_set_local(address.get(), local.get());
  CheckNetlink(rtnl_addr_add(socket, address.get(), 0), doing);
  BringUp(socket, "lo");
  BringUp(socket, name);
}

}  // namespace

LabSwitch::LabSwitch() : socket_(EnterNetwork()) {
  CheckNetlink(rtnl_link_bridge_add(socket_.get(), kBridge),
               "making a bridge, which needs the kernel module bridge");
  Configure(socket_.get(), kBridge, kOwnNumber);
}

void LabSwitch::Plug(unsigned number) const {
  const std::shared_ptr<nl_sock> host = EnterNetwork();
  const std::string port = "port" + std::to_string(number);
  nl_sock* own = socket_.get();
  CheckNetlink(rtnl_link_veth_add(own, port.c_str(), "eth0", getpid()),
               "making a cable, which needs the kernel module veth");
  CheckNetlink(rtnl_link_enslave(own, FindLink(own, kBridge).get(), FindLink(own, port).get()),
               "plugging in " + port);
  BringUp(own, port);
  Configure(host.get(), "eth0", number);
}

}  // namespace verbsd::verbsctl
