#include "daemon/control/capacity.h"

#include <fstream>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "datapath/os/posix.h"

namespace verbsd::daemon {
namespace {

// A file that is missing, or that says "max", sets no limit.
uint64_t LimitIn(const std::filesystem::path& file) {
  uint64_t limit = 0;
  return (std::ifstream(file) >> limit) ? limit : config::kUnlimited;
}

// A cgroup is also bound by the limits of its ancestors. A container may see only some of them.
uint64_t LowestLimitAbove(std::filesystem::path dir, const std::filesystem::path& cgroup,
                          const char* file) {
  uint64_t lowest = LimitIn(dir / file);
  for (const auto& name : cgroup.relative_path()) {
    dir /= name;
    lowest = std::min(lowest, LimitIn(dir / file));
  }
  return lowest;
}

// Each line is ID:CONTROLLERS:PATH, and version 2 names no controllers: see cgroups(7).
uint64_t CgroupMemory(const std::filesystem::path& root) {
  const std::filesystem::path mount = root / "sys/fs/cgroup";
  uint64_t lowest = config::kUnlimited;
  std::ifstream cgroups(root / "proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::string &controllers = fields[1], &cgroup = fields[2];
    if (controllers.empty()) {
      lowest = std::min({lowest, LowestLimitAbove(mount, cgroup, "memory.max"),
                         LowestLimitAbove(mount, cgroup, "memory.high")});
    } else if (controllers == "memory") {
      lowest =
          std::min(lowest, LowestLimitAbove(mount / "memory", cgroup, "memory.limit_in_bytes"));
    }
  }
  return lowest;
}

std::string DescribeLimit(int resource, const char* what, const char* unit, uint64_t per_unit) {
  const uint64_t limit = ResourceLimit(resource);
  if (limit == config::kUnlimited) return "";
  return absl::StrCat("; the daemon's limit on ", what, " is ", limit / per_unit, unit);
}

}  // namespace

Capacity MeasureCapacity(const std::filesystem::path& root) {
  const uint64_t ram = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  return {.memory = std::min({ram, CgroupMemory(root), ResourceLimit(RLIMIT_AS)}),
          .descriptors =
              std::min(ResourceLimit(RLIMIT_NOFILE), LimitIn(root / "proc/sys/fs/file-max"))};
}

// All users together leave the daemon a quarter of its descriptors and, since there are three
// limits on memory, a quarter of that too. A private daemon has no other user to protect.
config::Limits ResolveLimits(const config::Settings& settings, const Capacity& capacity) {
  config::Limits limits = settings.limits;
  for (size_t i = 0; i < config::kResources.size(); ++i) {
    uint64_t &per_user = limits.per_user[i], &overall = limits.overall[i];
    const bool is_memory = config::kResources[i].in_bytes;
    const uint64_t one_share = is_memory ? capacity.memory / 8 : capacity.descriptors / 2;
    const uint64_t all_shares = is_memory ? capacity.memory / 4 : capacity.descriptors / 4 * 3;
    if (per_user == config::kAutoLimit)
      per_user = settings.is_private ? config::kUnlimited : one_share;
    // A user may have what the settings allow, even if that is more than the machine can spare.
    if (overall == config::kAutoLimit) overall = std::max(all_shares, per_user);
  }
  return limits;
}

bool IsShortage(int error) {
  return error == EMFILE || error == ENFILE || error == ENOMEM || error == EFBIG;
}

// Libraries give no errno, and a thread whose stack cannot be mapped gives EAGAIN.
std::string ExplainFailure(const std::exception& failure) {
  const auto* system = dynamic_cast<const std::system_error*>(&failure);
  const int error = system != nullptr ? system->code().value() : ENOMEM;
  std::string text =
      dynamic_cast<const std::bad_alloc*>(&failure) ? "out of memory" : failure.what();
  if (error == EMFILE) text += DescribeLimit(RLIMIT_NOFILE, "file descriptors (ulimit -n)", "", 1);
  if (error == EFBIG) text += DescribeLimit(RLIMIT_FSIZE, "file size (ulimit -f)", " KiB", 1024);
  if (error == ENOMEM || error == EAGAIN) {
    text += DescribeLimit(RLIMIT_AS, "address space (ulimit -v)", " KiB", 1024);
  }
  return text;
}

}  // namespace verbsd::daemon
