#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <vector>

#include "datapath/os/posix.h"

// A lab is a user namespace with its own processes, mounts and network. When its first process
// ends, the kernel removes all that was in it.
namespace verbsd::verbsctl {

// Only the lab's processes see this directory.
inline const std::filesystem::path kLabDir = "/run/verbsd-lab";
// This shows each host the runtime directory of its own daemon. The path is the same on all of
// them, since a launcher such as MPICH's gives its own environment to the programs of every host.
inline const std::filesystem::path kLocalRuntimeDir = kLabDir / "local";

// Calls `run` as the first process of a new lab, which exits with the result. Returns its pid.
pid_t StartLab(const std::function<int()>& run);

// The network, host name and mounts that make one host of a lab.
class HostNamespaces {
 public:
  // Returns those that this process is in.
  static HostNamespaces Current() { return HostNamespaces("/proc/self/ns"); }
  // Moves this process to new ones, and returns them. `dir` is to be the host's own.
  static HostNamespaces Create(const std::string& name, const std::filesystem::path& dir);

  // Opens those that Create has published in a host's directory.
  explicit HostNamespaces(const std::filesystem::path& dir);

  void Enter() const;

 private:
  std::vector<UniqueFd> files_;
};

// Gives a file other contents, for this process's mount namespace alone.
void ReplaceFile(const std::filesystem::path& file, const std::string& contents,
                 const std::filesystem::path& kept_in);

}  // namespace verbsd::verbsctl
