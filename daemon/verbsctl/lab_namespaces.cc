#include "daemon/verbsctl/lab_namespaces.h"

#include <linux/capability.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

#include <fstream>
#include <iostream>

#include <absl/strings/str_cat.h>

#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::verbsctl {
namespace {

namespace fs = std::filesystem;

constexpr std::array kHostNamespaces{"net", "uts", "mnt"};

std::string FirstLineOf(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

// A container sees its host's AppArmor setting, whichever of the two is in the way.
std::string WhatForbidsNamespaces(int error) {
  if (FirstLineOf("/proc/sys/kernel/unprivileged_userns_clone") == "0") {
    return "allow them with `sudo sysctl kernel.unprivileged_userns_clone=1`";
  }
  if (error == ENOSPC) return "allow more with `sudo sysctl user.max_user_namespaces=15000`";
  const bool is_restricted =
      FirstLineOf("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1";
  return absl::StrCat(
      is_restricted
          ? "allow them with `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. "
          : "a sandbox or a chroot forbids them. ",
      "Docker needs `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
      "--security-opt systempaths=unconfined`, and a systemd unit `RestrictNamespaces=no`");
}

void CheckAllowed(long result, const std::string& doing) {
  if (result >= 0) return;
  const int error = errno;
  throw std::runtime_error(absl::StrCat("a lab needs user namespaces, and ", doing, " failed (",
                                        std::strerror(error), "): ", WhatForbidsNamespaces(error)));
}

void WriteMap(pid_t child, const char* name, const std::string& text) {
  const UniqueFd file(open(absl::StrCat("/proc/", child, "/", name).c_str(), O_WRONLY | O_CLOEXEC));
  CheckAllowed(file ? write(file.get(), text.data(), text.size()) : -1,
               absl::StrCat("writing ", name));
}

// Each id stays what it is. Root keeps all that it has, and with them its access to others' files.
std::string IdentityMap(const char* name, unsigned own) {
  if (geteuid() != 0) return absl::StrCat(own, " ", own, " 1\n");
  std::ifstream ours(absl::StrCat("/proc/self/", name));
  std::string map;
  for (uint64_t first = 0, outside = 0, count = 0; ours >> first >> outside >> count;) {
    absl::StrAppend(&map, first, " ", first, " ", count, "\n");
  }
  return map;
}

// These reach no further than the lab. They let its programs enter a host and change its network,
// under the user's own uid, since MPI refuses to run as root.
void KeepCapabilitiesAcrossExec() {
  constexpr std::array kKept{CAP_NET_ADMIN, CAP_NET_RAW, CAP_SYS_ADMIN, CAP_SYS_CHROOT,
                             CAP_SYS_PTRACE};
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  CheckAllowed(syscall(SYS_capget, &header, sets.data()), "capget");
  for (const int capability : kKept) sets[0].inheritable |= CAP_TO_MASK(capability);
  CheckAllowed(syscall(SYS_capset, &header, sets.data()), "capset");
  for (const int capability : kKept) {
    CheckAllowed(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability, 0, 0),
                 "keeping a capability");
  }
}

// Mounts a new file system. Returns a descriptor's path to what it has covered, and the descriptor.
std::pair<fs::path, UniqueFd> Cover(const char* dir, const char* type, unsigned long flags) {
  UniqueFd covered(CheckCall(open(dir, O_PATH | O_CLOEXEC), absl::StrCat("opening ", dir)));
  // A user namespace may mount procfs and sysfs only with the atime flags that they already have.
  struct statvfs former {};
  fstatvfs(covered.get(), &former);
  if (former.f_flag & ST_NODIRATIME) flags |= MS_NODIRATIME;
  if (!(former.f_flag & ST_RELATIME)) {
    flags |= (former.f_flag & ST_NOATIME) ? MS_NOATIME : MS_STRICTATIME;
  }
  CheckAllowed(mount(type, dir, type, flags | MS_NOSUID | MS_NODEV, nullptr),
               absl::StrCat("mounting ", dir));
  const fs::path path = absl::StrCat("/proc/self/fd/", covered.get());
  return {path, std::move(covered)};
}

// The source may have gone meanwhile.
void Bind(const fs::path& source, const fs::path& target) {
  const int result = mount(source.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr);
  if (result != 0 && errno != ENOENT) CheckCall(result, "mounting " + target.string());
}

// A sysfs shows the network of the process that mounted it.
void MountSysfs() {
  const auto [covered, held] = Cover("/sys", "sysfs", MS_RDONLY | MS_NOEXEC);
  Bind(covered / "fs/cgroup", "/sys/fs/cgroup");
}

// Makes a directory the lab's own, so that what is made in it goes with the lab. It shows all that
// the real one has, but for the entries that are to be hidden.
void Shadow(const char* dir, std::initializer_list<fs::path> hidden) {
  const auto [covered, held] = Cover(dir, "tmpfs", 0);
  for (const fs::directory_entry& entry : fs::directory_iterator(covered)) {
    const fs::path copy = dir / entry.path().filename();
    if (std::ranges::count(hidden, copy) != 0) continue;
    std::error_code gone;
    if (entry.is_symlink(gone)) {
      fs::copy_symlink(entry, copy, gone);
      continue;
    }
    entry.is_directory(gone) ? void(fs::create_directory(copy)) : void(std::ofstream(copy));
    Bind(entry, copy);
  }
}

int RunAsInit(const UniqueFd& mapped, const std::function<int()>& run) {
  try {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (char byte = 0; read(mapped.get(), &byte, 1) != 1) return 1;
    KeepCapabilitiesAcrossExec();
    Cover("/proc", "proc", MS_NOEXEC);
    MountSysfs();
    // nscd would answer from the real /etc/hosts.
    Shadow("/run", {kLabDir, abi::kSystemRuntimeDir, "/run/nscd"});
    fs::permissions("/run", fs::perms{0755});
    fs::create_directories(kLocalRuntimeDir);
    if (fs::exists("/dev/shm")) Shadow("/dev/shm", {});
    return run();
  } catch (const std::exception& failure) {
    std::cerr << "verbsctl: " << failure.what() << '\n';
    return 1;
  }
}

}  // namespace

pid_t StartLab(const std::function<int()>& run) {
  std::array<int, 2> ends{};
  CheckCall(pipe2(ends.data(), O_CLOEXEC), "starting a lab");
  UniqueFd mapped(ends[0]), mapping(ends[1]);
  constexpr long kFlags =
      CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC;
  const auto child = static_cast<pid_t>(syscall(SYS_clone, kFlags | SIGCHLD, 0, 0, 0, 0));
  CheckAllowed(child, "creating one");
  if (child == 0) {
    mapping = {};
    _exit(RunAsInit(mapped, run));
  }
  if (geteuid() != 0) WriteMap(child, "setgroups", "deny");
  WriteMap(child, "uid_map", IdentityMap("uid_map", geteuid()));
  WriteMap(child, "gid_map", IdentityMap("gid_map", getegid()));
  CheckCall(write(mapping.get(), "", 1), "starting a lab");
  return child;
}

// UCX takes processes with one boot ID for neighbours, and would join them by shared memory.
HostNamespaces HostNamespaces::Create(const std::string& name, const fs::path& dir) {
  CheckAllowed(unshare(CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWNS), "creating a host");
  CheckCall(sethostname(name.data(), name.size()), "naming a host");
  MountSysfs();
  Bind(dir, kLocalRuntimeDir);
  ReplaceFile("/proc/sys/kernel/random/boot_id", FirstLineOf("/proc/sys/kernel/random/uuid") + "\n",
              dir);
  HostNamespaces created = Current();
  for (size_t i = 0; i < kHostNamespaces.size(); ++i) {
    fs::create_symlink(absl::StrCat("/proc/", getpid(), "/fd/", created.files_[i].get()),
                       dir / kHostNamespaces[i]);
  }
  return created;
}

HostNamespaces::HostNamespaces(const fs::path& dir) {
  for (const char* name : kHostNamespaces) {
    files_.emplace_back(
        CheckCall(open((dir / name).c_str(), O_RDONLY | O_CLOEXEC), "opening a host's namespace"));
  }
}

// Entering a mount namespace moves a process to its root, so this returns to the working directory.
// If that has no usable path there, the process keeps the one that it had.
void HostNamespaces::Enter() const {
  const UniqueFd here(open("/proc/self/cwd", O_PATH | O_CLOEXEC));
  std::error_code nameless;
  const fs::path path = fs::current_path(nameless);
  for (const UniqueFd& file : files_) CheckCall(setns(file.get(), 0), "entering a host");
  if (chdir(path.c_str()) != 0) (void)!fchdir(here.get());
}

void ReplaceFile(const fs::path& file, const std::string& contents, const fs::path& kept_in) {
  const fs::path replacement = kept_in / file.filename();
  std::ofstream(replacement) << contents;
  Bind(replacement, file);
}

}  // namespace verbsd::verbsctl
