#pragma once

#include <filesystem>
#include <vector>

#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/supervisor.h"

namespace verbsd::verbsctl {

// Returns the number of the run that this process is in, or zero.
uint64_t EnclosingRun();
// Warns that its options do not reach `daemons`, and has what follows belong to it no more.
void LeaveEnclosingRun(const std::string& daemons);

// Runs the program with the options' faults and checks on each of these daemons, and returns the
// exit status for verbsctl. Several daemons are the hosts of a lab.
int RunTrial(const Options& options, const std::vector<std::filesystem::path>& runtime_dirs,
             const Supervisor& supervisor);

}  // namespace verbsd::verbsctl
