#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "protocol/time.h"

namespace verbsd::verbsctl {

// The parsed command line. main.cc says which command takes which option, and what each means.
struct Options {
  bool json = false;
  bool nonzero = false;
  bool is_private = false;
  bool share_pages = false;
  bool check = false;
  bool require_traffic = false;
  uint32_t ignored_findings = 0;  // It has a bit for each abi::Finding.
  unsigned hosts = 0;
  std::string host;
  std::optional<std::string> device, log_level;
  std::string kind;
  std::optional<std::string> peer;
  uint16_t port = 0;
  Duration since = std::chrono::minutes(5);
  std::string output = "-";
  std::optional<uint32_t> pid, qp, count, snap_length, fault_id;
  std::optional<Duration> duration;
  Duration interval = std::chrono::seconds(1);
  std::vector<std::string> visible_devices, names, faults, settings;
  char** program = nullptr;  // The end of argv, for execvp.

  bool is_trial() const { return !faults.empty() || check || require_traffic; }
};

// Each command returns its exit status, or throws. Those that run a program may not return.
int Run(const Options& options);
int Status(const Options& options);
int Counters(const Options& options);
int Res(const Options& options);
int Top(const Options& options);
int Capture(const Options& options);
int Debug(const Options& options);
int Doctor(const Options& options);
int AddFault(const Options& options);
int ListFaults(const Options& options);
int ClearFaults(const Options& options);
int Lab(const Options& options);
int LabExec(const Options& options);

}  // namespace verbsd::verbsctl
