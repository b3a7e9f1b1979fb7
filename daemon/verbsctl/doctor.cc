#include <cstring>
#include <iostream>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "config/load.h"
#include "config/version.h"
#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/connection.h"
#include "daemon/verbsctl/installation.h"
#include "verbs_shim/abi/memory_descriptor.h"
#include "verbs_shim/abi/runtime_dir.h"

// `verbsctl doctor` checks what an RDMA program needs, in the order in which it needs it.
namespace verbsd::verbsctl {
namespace {

namespace fs = std::filesystem;

struct Symptom {
  const char* counter;
  const char* cause;
  const char* remedy;
};

constexpr auto kSymptoms = std::to_array<Symptom>({
    {"req_transport_retries_exceeded", "a peer stopped answering",
     "check that it runs, that UDP port 4791 reaches it, and that both MTUs agree"},
    {"req_rnr_retries_exceeded", "a peer had no receive posted",
     "post receives sooner, or set rnr_retry to 7"},
    {"req_remote_access_errors", "a peer denied access",
     "check the rkey, the range and the access flags of its region and QP"},
    {"cm_mtu_rejects", "a client's MTU was larger than this port's",
     "unless the client is verbsd, which tries again, give both interfaces one MTU"},
    {"mpa_startup_errors", "a TCP peer did not begin with MPA",
     "check that both ends use their iWARP device, and that nothing else uses the port"},
    {"connections_lost", "a TCP connection was reset or timed out",
     "see the daemon's log for the peer, and check that it runs"},
    {"sysfs_errors", "its sysfs files could not be written",
     "see the daemon's log, and make room in the runtime directory"},
    {"cq_overruns", "a CQ overflowed", "poll it sooner, or make it larger"},
    {"memory_faults", "registered memory had been unmapped, or its protection forbade an access",
     "keep a buffer until the requests that use it have completed"},
    {"drop_bad_icrc", "packets were changed on the way", "take NAT off the path"},
    {"drop_foreign_address", "packets came for an address that the interface does not have",
     "if another interface has it, run `sudo sysctl net.ipv4.conf.all.arp_ignore=1 "
     "net.ipv4.conf.all.arp_announce=2`"},
    {"drop_no_neighbour", "a next hop did not answer", "ping the peer, and see `ip neigh`"},
    {"drop_tx_failed", "the interface would not take packets",
     "check that it is up, and that its MTU has not shrunk"},
    {"drop_rx_ring_full", "packets came faster than a worker took them",
     "see `verbsctl top`, and give the daemon more workers or a faster link"},
});

class Findings {
 public:
  using Text = const std::string&;

  void Ok(Text check, Text finding) { Add("ok", check, finding, ""); }
  void Warn(Text check, Text finding, Text remedy) { Add("warning", check, finding, remedy); }
  void Fail(Text check, Text finding, Text remedy) { Add("failed", check, finding, remedy); }
  // Splits one of verbsctl's error messages, which end with a colon and their remedy.
  void Fail(Text check, Text message) {
    const size_t colon = std::min(message.rfind(": "), message.size());
    Fail(check, message.substr(0, colon), message.substr(std::min(colon + 2, message.size())));
  }

  // Returns the exit status.
  int Print(bool as_json) const {
    std::string text;
    for (const Json& row : list_) {
      const auto field = [&](const char* name) { return row[name].get<std::string>(); };
      text += absl::StrFormat("%-8s %s: %s\n", field("result"), field("check"), field("finding"));
      if (!field("remedy").empty()) text += "         -> " + field("remedy") + '\n';
    }
    std::cout << (as_json ? list_.dump(2) + '\n' : text);
    return std::ranges::any_of(list_, [](const Json& row) { return row["result"] == "failed"; });
  }

 private:
  void Add(Text result, Text check, Text finding, Text remedy) {
    list_.push_back(
        {{"check", check}, {"result", result}, {"finding", finding}, {"remedy", remedy}});
  }

  Json list_ = Json::array();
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

void CheckDaemon(Findings& findings, const Json& status) {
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
  if (status["shortages"] != 0) {
    findings.Warn("daemon",
                  status["shortages"].dump() + " requests failed for want of descriptors or memory",
                  "see the daemon's log, and raise the limit that it names");
  }
  if (status["log_lines_lost"] != 0) {
    findings.Warn("log", status["log_lines_lost"].dump() + " lines were lost",
                  "check that the daemon's standard error is being read, or has room");
  }
  for (const auto& [name, limit] : status["limits"].items()) {
    if (limit["refused"] == 0) continue;
    findings.Warn("limits",
                  absl::StrCat(limit["refused"].dump(), " requests for ", name, " were refused"),
                  absl::StrCat("look for a leak with `verbsctl res`, or raise ", name,
                               " in [limits.per_user] or [limits.overall] and reload"));
  }
}

void CheckDevice(Findings& findings, const std::string& name, const Json& device,
                 const Json& counters) {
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

  Json all = counters["device"];
  all.update(counters["ports"]["1"]);
  for (const auto& [counter, cause, remedy] : kSymptoms) {
    if (all.value(counter, 0.0) == 0) continue;
    findings.Warn(name, absl::StrCat(cause, " (", counter, " is ", all[counter].dump(), ")"),
                  remedy);
  }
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
  CheckDaemon(findings, status);
  CheckConfig(findings, status["config"]);
  for (const auto& [name, device] : status["devices"].items()) {
    CheckDevice(findings, name, device, report.at("counters").at(name));
  }
  return findings.Print(options.json);
}

}  // namespace verbsd::verbsctl
