#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// These check the host before DPDK starts, since its own errors seldom give the cause.
namespace verbsd::datapath {

// Returns a port's device string without the arguments for its driver.
inline std::string NameOfPort(const std::string& port) { return port.substr(0, port.find(',')); }
bool IsPciAddress(const std::string& name);

enum class PageSize : uint8_t { kOrdinary, kHuge };

// Chooses huge pages if there are ports to own and `bytes` of them are free. Throws, with the
// remedy, if a NIC is missing, is not bound for DPDK, or cannot work without huge pages.
PageSize CheckHost(const std::vector<std::string>& ports, uint64_t bytes,
                   const std::filesystem::path& sysfs = "/sys");

}  // namespace verbsd::datapath
