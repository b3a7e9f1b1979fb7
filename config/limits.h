#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace verbsd::config {

// The resources that clients can hold, in the order of kResources.
enum class Resource : uint8_t {
  kClients,
  kContexts,
  kPds,
  kAhs,
  kMrs,
  kMws,
  kChannels,
  kCqs,
  kSrqs,
  kQps,
  kCmIds,
  kHalfOpen,
  kCaptures,
  kMemberships,
  kSharedRegions,
  kSharedMemory,
  kRingMemory,
  kObjectMemory,
  kDescriptors,
};

inline constexpr uint64_t kUnlimited = UINT64_MAX;
// The daemon derives such a limit from the memory and the descriptors that it has.
inline constexpr uint64_t kAutoLimit = kUnlimited - 1;

struct ResourceInfo {
  const char* name;
  uint64_t
      per_user;  // The default limit. Unless it is kAutoLimit, the overall one is four times this.
  bool in_bytes = false;
};

inline constexpr auto kResources = std::to_array<ResourceInfo>({
    {"clients", 1 << 15},
    {"contexts", 1 << 11},
    {"pds", 1 << 17},
    {"ahs", 1 << 20},
    {"mrs", 1 << 21},
    {"mws", 1 << 21},
    {"channels", 1 << 16},
    {"cqs", 1 << 17},
    {"srqs", 1 << 16},
    {"qps", 1 << 16},
    {"cm_ids", 1 << 17},
    {"half_open", 1 << 14},
    {"taps", 4},
    {"memberships", 1 << 9},
    {"shared_regions", 1 << 13},  // Each is a mapping, and Linux gives a process 65,530.
    {"shared_memory", kAutoLimit, true},
    {"ring_memory", kAutoLimit, true},
    {"object_memory", kAutoLimit, true},
    {"descriptors", kAutoLimit},
});

// A quantity of each resource, in the order of kResources.
using Amounts = std::array<uint64_t, kResources.size()>;

constexpr Amounts DefaultLimits(uint64_t users) {
  Amounts limits{};
  for (size_t i = 0; i < limits.size(); ++i) {
    limits[i] = kResources[i].per_user == kAutoLimit ? kAutoLimit : users * kResources[i].per_user;
  }
  return limits;
}

struct Limits {
  Amounts per_user = DefaultLimits(1);
  Amounts overall = DefaultLimits(4);
};

}  // namespace verbsd::config
