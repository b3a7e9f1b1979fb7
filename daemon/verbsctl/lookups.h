#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What capture and debug need from the daemon's reports, without the JSON. See report.cc.
namespace verbsd::verbsctl {

std::vector<std::string> DeviceNames();  // In the order of their numbers.
uint32_t DeviceNumber(const std::string& name);
bool CanSeeQp(uint32_t number);

}  // namespace verbsd::verbsctl
