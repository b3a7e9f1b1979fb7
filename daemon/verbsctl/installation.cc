#include "daemon/verbsctl/installation.h"

#include <absl/strings/str_cat.h>

#include "daemon/control/runtime_dir.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::verbsctl {
namespace {

namespace fs = std::filesystem;

// The paths are relative to this executable, so that an installation is relocatable.
fs::path FindInstalledFile(std::initializer_list<const char*> places) {
  const fs::path here = fs::read_symlink("/proc/self/exe").parent_path();
  for (const char* place : places) {
    if (fs::exists(here / place)) return fs::canonical(here / place);
  }
  throw std::runtime_error("cannot find " + (here / *places.begin()).lexically_normal().string());
}

}  // namespace

fs::path FindDaemon() { return FindInstalledFile({"verbsd", "../bin/verbsd"}); }

fs::path FindShim() {
  return FindInstalledFile({VERBSD_LIBDIR_FROM_BINDIR "/libverbsd-shim.so",
                            "../lib/libverbsd-shim.so", "../verbs_shim/libverbsd-shim.so"});
}

// The dynamic loader splits LD_PRELOAD at spaces and colons, expands $LIB, and has no escape.
fs::path FindPreloadableShim() {
  fs::path shim = FindShim();
  if (shim.string().find_first_of(" :$") == std::string::npos) return shim;
  // The runtime directory may have such a name too, or belong to another user.
  const fs::path dir = absl::StrCat(abi::TemporaryDir(), "/verbsd-", geteuid(), "-shim");
  daemon::MakeOwnDir(dir, 0755, "remove it, or move verbsd to a path with no space, colon or $");
  chmod(dir.c_str(), 0755);  // Whatever the umask, a child that changes its uid needs the link.
  fs::path link = dir / absl::StrCat("libverbsd-shim-", absl::Hex(fs::hash_value(shim)), ".so");
  if (symlink(shim.c_str(), link.c_str()) != 0) {
    CheckCall(errno == EEXIST && fs::read_symlink(link) == shim ? 0 : -1,
              "making the link " + link.string());
  }
  return link;
}

}  // namespace verbsd::verbsctl
