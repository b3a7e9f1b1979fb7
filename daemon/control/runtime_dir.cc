#include "daemon/control/runtime_dir.h"

#include <fcntl.h>
#include <sys/file.h>

#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::daemon {

void MakeRuntimeDir(const std::filesystem::path& dir, bool is_private) {
  std::error_code ignored;
  std::filesystem::create_directories(dir.parent_path(), ignored);
  if (mkdir(dir.c_str(), is_private ? 0700 : 0755) == 0) return;
  CheckCall(errno == EEXIST ? 0 : -1, "creating " + dir.string());

  struct stat name {
  }, folder{};
  CheckCall(lstat(dir.c_str(), &name) | stat(dir.c_str(), &folder), "examining " + dir.string());
  for (const uid_t owner : {name.st_uid, folder.st_uid}) {
    if (owner != geteuid() && owner != 0) {
      throw std::runtime_error(
          dir.string() +
          " belongs to another user: set VERBSD_RUNTIME_DIR to a folder of your own");
    }
  }
}

std::filesystem::path ChooseRuntimeDir(bool is_private) {
  if (is_private) return abi::PrivateRuntimeDir().data();
  std::filesystem::path system = abi::kSystemRuntimeDir;
  const bool writable = eaccess(system.c_str(), W_OK) == 0 ||
                        (errno == ENOENT && eaccess(system.parent_path().c_str(), W_OK) == 0);
  if (writable && abi::Setting("VERBSD_RUNTIME_DIR") == nullptr) return system;
  return abi::OwnRuntimeDir().data();
}

void WriteScope(const std::filesystem::path& dir, bool is_private) {
  const std::filesystem::path path = dir / abi::kScopeName;
  const std::string scope(is_private ? abi::NetworkScope().data() : abi::kHostScope);
  const std::string doing = "writing " + path.string();
  const UniqueFd file(CheckCall(
      open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0644), doing));
  CheckCall(static_cast<int>(write(file.get(), scope.data(), scope.size())), doing);
}

UniqueFd LockRuntimeDir(const std::filesystem::path& dir) {
  const std::filesystem::path path = dir / "lock";
  UniqueFd lock(CheckCall(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600),
                          "opening " + path.string()));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) return {};
  return lock;
}

}  // namespace verbsd::daemon
