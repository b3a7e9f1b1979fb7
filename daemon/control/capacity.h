#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "config/settings.h"

namespace verbsd::daemon {

// What the machine, the daemon's cgroups and its resource limits allow it.
struct Capacity {
  uint64_t memory;
  uint64_t descriptors;
};

// `root` is the directory that has /proc and /sys.
Capacity MeasureCapacity(const std::filesystem::path& root = "/");

// Returns the configured limits, with a share of the capacity in place of each config::kAutoLimit.
config::Limits ResolveLimits(const config::Settings& settings, const Capacity& capacity);

// Whether the errno means that descriptors, memory, address space or file size have run out.
bool IsShortage(int error);

// Returns the message of a failure, and names the daemon's resource limit that may have caused it.
std::string ExplainFailure(const std::exception& failure);

}  // namespace verbsd::daemon
