#include <cmath>
#include <cstring>

#include <absl/strings/str_cat.h>
#include <absl/time/time.h>

#include "config/load.h"
#include "config/version.h"
#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/connection.h"
#include "daemon/verbsctl/doctor_peer.h"
#include "daemon/verbsctl/installation.h"
#include "verbs_shim/abi/memory_descriptor.h"
#include "verbs_shim/abi/runtime_dir.h"

// `verbsctl doctor` checks what an RDMA program needs, in the order in which it needs it.
namespace verbsd::verbsctl {
namespace {

namespace fs = std::filesystem;

// Tells whether a total of the daemon's has risen in the time that is being judged.
class RecentRises {
 public:
  RecentRises(const Json& report, Duration since)
      : ages_(report["seconds_since_rise"]),
        seconds_(std::chrono::duration<double>(since).count()) {}

  bool Covers(double seconds_ago) const { return seconds_ago <= seconds_; }
  bool Has(const std::string& total) const { return ages_.contains(total) && Covers(ages_[total]); }

 private:
  const Json& ages_;
  double seconds_;
};

// The daemon accesses a program's memory in the same way, through /proc/self/mem.
void CheckMemory(Findings& findings) {
  const UniqueFd memory(open("/proc/self/mem", O_RDWR | O_CLOEXEC));
  if (!memory) {
    findings.Fail("memory", absl::StrCat("/proc/self/mem cannot be opened (", strerror(errno), ")"),
                  "mount /proc read-write, and have any security policy allow that file");
  } else if (const int error = abi::TestWritingMemory(memory.get())) {
    findings.Fail("memory",
                  absl::StrCat("/proc/self/mem cannot be written (", strerror(error), ")"),
                  "the kernel or a sandbox forbids it, so use another, as in a virtual machine");
  } else {
    findings.Ok("memory", "/proc/self/mem can be written");
  }
}

void CheckHost(Findings& findings) {
  try {
    findings.Ok("shim", FindShim());
  } catch (const std::exception& failure) {
    findings.Fail("shim", failure.what(), "install verbsd again");
  }

  // conda-forge's libibverbs reads the environment's own /etc.
  constexpr const char* kDriver = "/etc/libibverbs.d/rxe.driver";
  const char* conda = abi::Setting("CONDA_PREFIX");
  const std::string in_conda = absl::StrCat(conda != nullptr ? conda : "", kDriver);
  if (const std::string driver = fs::exists(in_conda) ? in_conda : kDriver; fs::exists(driver)) {
    findings.Ok("provider", driver);
  } else {
    findings.Fail("provider", absl::StrCat("libibverbs has no ", kDriver),
                  "install the package ibverbs-providers, or on RHEL libibverbs");
  }

  CheckMemory(findings);

  std::error_code absent;
  if (!fs::is_empty("/sys/class/infiniband", absent) && !absent) {
    findings.Warn("kernel", "the host has RDMA devices of its own, which the shim hides",
                  "run the programs that need those without `verbsctl run`");
  }
}

void CheckConfig(Findings& findings, const std::string& path) {
  if (eaccess(path.c_str(), R_OK) != 0) return;
  try {
    config::LoadFile(path);
    findings.Ok("config", path);
  } catch (const config::Error& error) {
    findings.Fail("config", error.what(), "mend it: until then the daemon cannot start or reload");
  }
}

void CheckDaemon(Findings& findings, const Json& status, const RecentRises& recent) {
  const std::string version = status["version"];
  findings.Ok("daemon", absl::StrCat("version ", version, ", pid ", status["pid"].get<int>()));
  if (version != VERBSD_VERSION || status.value("commit", "") != config::kCommit) {
    findings.Warn("daemon", "it is not the same build as " + config::VersionLine("verbsctl"),
                  "restart the daemon");
  }
  if (const std::string why = ExplainAccessDenied(); !why.empty()) findings.Fail("daemon", why);
  if (status["private"]) {
    findings.Warn("daemon", "it is a private one, which reaches only this host",
                  "to reach others, run `sudo systemctl start verbsd` or `verbsd --netdev IF`");
  }
  for (const auto& [name, netdev] : status["awaited"].items()) {
    findings.Fail(name, "it is not served: " + netdev.get<std::string>() + " is missing or unfit",
                  "compare the name with `ip link`, and see the daemon's log");
  }
  if (recent.Has("shortages")) {
    findings.Warn("daemon",
                  status["shortages"].dump() + " requests failed for want of descriptors or memory",
                  "see the daemon's log, and raise the limit that it names");
  }
  if (recent.Has("log_lines_lost")) {
    findings.Warn("log", status["log_lines_lost"].dump() + " lines were lost",
                  "check that the daemon's standard error is being read, or has room");
  }
  for (const auto& [name, limit] : status["limits"].items()) {
    if (!recent.Has(name)) continue;
    findings.Warn("limits",
                  absl::StrCat(limit["refused"].dump(), " requests for ", name, " were refused"),
                  absl::StrCat("look for a leak with `verbsctl res`, or raise ", name,
                               " in [limits.per_user] or [limits.overall] and reload"));
  }
}

void CheckDevice(Findings& findings, const std::string& name, const Json& device,
                 const RecentRises& recent) {
  const std::string netdev = device["netdev"];
  const auto gids = device["gids"].items();
  const auto routable = std::find_if(gids.begin(), gids.end(), [](const auto& gid) {
    return !gid.value().template get<std::string>().starts_with("fe80:");
  });
  if (device["state"] != "up") {
    findings.Fail(name, "the port is down",
                  "run `sudo ip link set " + netdev + " up`, and check its cable and its MTU");
  } else if (routable == gids.end()) {
    findings.Warn(name, "it has only a link-local address",
                  "run `sudo ip addr add ADDRESS/PREFIX dev " + netdev + "`");
  } else {
    findings.Ok(name, absl::StrCat("up, MTU ", device["mtu"].dump(), ", GID ", routable.key(),
                                   " is ", routable.value().get<std::string>(),
                                   device["link"] == "none" ? ", for this host only" : ""));
  }
  for (const Json& hazard : device.value("hazards", Json::array())) {
    findings.Warn(name, hazard["finding"], hazard["remedy"]);
  }
  if (recent.Has("sysfs_errors of " + name)) {
    findings.Warn(name, "its sysfs files could not be written",
                  "see the daemon's log, and make room in the runtime directory");
  }
  if (device["stalled_qps"] != 0) {
    findings.Warn(name, "QPs that are stalled now: " + device["stalled_qps"].dump(),
                  "`verbsctl res qp` shows each one's OLDEST-MS and CAUSE");
  }
}

void CheckIncidents(Findings& findings, const std::string& device, const Json& incidents,
                    const RecentRises& recent) {
  size_t hidden = 0;
  for (const Json& incident : incidents) {
    const double seconds_ago = incident["seconds_ago"];
    if (!recent.Covers(seconds_ago)) continue;
    if (!incident.contains("finding")) {
      ++hidden;
      continue;
    }
    const std::string times =
        incident["count"] == 1 ? "" : incident["count"].dump() + " times, last ";
    const std::string age = absl::FormatDuration(absl::Seconds(std::ceil(seconds_ago)));
    findings.Warn(device,
                  absl::StrCat(incident["finding"].get<std::string>(), " (", times, age, " ago)"),
                  incident["remedy"], incident["cause"]);
  }
  if (hidden == 0) return;
  findings.Warn(device, absl::StrCat("incidents that concern other users or hosts: ", hidden),
                "run `sudo verbsctl doctor` to see them");
}

}  // namespace

int Doctor(const Options& options) {
  Findings findings;
  CheckHost(findings);
  Json report;
  try {
    report = FetchReport(abi::Topic::kOverview);
  } catch (const std::exception& failure) {
    findings.Fail("daemon", failure.what());
    CheckConfig(findings, config::kDefaultFile);
    return findings.Print(options.json);
  }
  const Json& status = report["status"];
  const RecentRises recent(report, options.since);
  CheckDaemon(findings, status, recent);
  CheckConfig(findings, status["config"]);
  for (const auto& [name, device] : status["devices"].items()) {
    CheckDevice(findings, name, device, recent);
    CheckIncidents(findings, name, report["incidents"][name], recent);
  }
  if (options.peer) CheckPeer(findings, *options.peer, options.port, status["devices"]);
  return findings.Print(options.json);
}

}  // namespace verbsd::verbsctl
