#include "daemon/net/hazards.h"

#include <glob.h>

#include <algorithm>
#include <fstream>
#include <span>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

namespace verbsd::daemon {
namespace {

std::string FirstLineOf(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

}  // namespace

// The NIC may be below a VLAN, a bond or both. With RoCE off, mlx5 keeps its RDMA device but has no
// GIDs (Linux's devlink/mlx5.rst). Otherwise one of the two default GIDs is for RoCEv2.
std::optional<Hazard> CheckForRoceNic(const std::string& netdev) {
  const std::string pattern = absl::StrCat("/sys/class/net/", netdev,
                                           "/{,lower_*/,lower_*/lower_*/}"
                                           "device/infiniband/*/ports/*/gid_attrs/types/[01]");
  glob_t found{};
  const absl::Cleanup release = [&] { globfree(&found); };
  glob(pattern.c_str(), GLOB_BRACE, nullptr, &found);
  if (std::ranges::none_of(std::span(found.gl_pathv, found.gl_pathc),
                           [](const char* type) { return FirstLineOf(type) == "RoCE v2"; })) {
    return std::nullopt;
  }
  return Hazard{
      absl::StrCat("the NIC of ", netdev,
                   " does RoCE itself, and may keep all that comes to UDP port 4791"),
      "use the NIC's own device, or turn that off with `devlink dev param set pci/ADDRESS name "
      "enable_roce value false cmode driverinit` and `devlink dev reload pci/ADDRESS`"};
}

std::optional<Hazard> CheckForArpFlux(const std::string& netdev, const std::string& sibling) {
  for (const std::string& scope : {std::string("all"), sibling}) {
    for (const char* setting : {"arp_ignore", "arp_filter"}) {
      const std::string path = absl::StrCat("/proc/sys/net/ipv4/conf/", scope, "/", setting);
      if (FirstLineOf(path) != "0") return std::nullopt;
    }
  }
  return Hazard{
      absl::StrCat(sibling, " is in the subnet of ", netdev,
                   " and answers ARP for it, so RoCE packets may arrive there and be lost"),
      absl::StrCat("serve ", sibling,
                   " too, or run `sudo sysctl net.ipv4.conf.all.arp_ignore=1 "
                   "net.ipv4.conf.all.arp_announce=2`")};
}

}  // namespace verbsd::daemon
