#pragma once

#include <optional>
#include <string>

// These find what in the host's set-up keeps RoCE packets from an interface whose port is up.
namespace verbsd::daemon {

struct Hazard {
  std::string finding;
  std::string remedy;

  bool operator==(const Hazard&) const = default;
};

// A NIC that does RoCE itself keeps UDP port 4791, though the kernel lets a socket bind to it.
std::optional<Hazard> CheckForRoceNic(const std::string& netdev);
// `sibling` is another interface in the same subnet, on which the daemon receives nothing.
std::optional<Hazard> CheckForArpFlux(const std::string& netdev, const std::string& sibling);

}  // namespace verbsd::daemon
