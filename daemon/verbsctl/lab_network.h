#pragma once

#include <memory>
#include <string>

struct nl_sock;

namespace verbsd::verbsctl {

// The bridge that joins a lab's hosts. It is in the network namespace where it was made, and has an
// address there, so that the lab's command can reach the hosts.
class LabSwitch {
 public:
  static constexpr unsigned kOwnNumber = 254;

  static std::string AddressOf(unsigned number) { return "192.0.2." + std::to_string(number); }

  LabSwitch();

  // Gives the network namespace that this process is now in an eth0, cabled to the bridge.
  void Plug(unsigned number) const;

 private:
  std::shared_ptr<nl_sock> socket_;
};

}  // namespace verbsd::verbsctl
