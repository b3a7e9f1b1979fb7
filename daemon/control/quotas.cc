#include "daemon/control/quotas.h"

#include <unistd.h>

#include <bit>

#include "datapath/os/log.h"
#include "verbs_shim/abi/payload_ring.h"

namespace verbsd::daemon {
namespace {

// What one unit of a resource takes from the daemon, apart from its rings.
struct Cost {
  uint64_t bytes = 0;
  uint64_t descriptors = 0;
};

// The sizes are upper estimates. They include kernel objects, and a row in `verbsctl res`.
Cost CostOf(Resource resource) {
  using enum Resource;
  switch (resource) {
    case kClients:
      return {8 << 10, 1};
    case kContexts:  // The connection, rings, doorbell and event channel, and two files in /proc.
      return {64 << 10, 7};
    case kChannels:
      return {16 << 10, 1};
    case kQps:
    case kCmIds:
      return {8 << 10};
    case kMemberships:
      return {4 << 10, 1};
    case kCaptures:
      return {0, 2};
    case kMrs:
    case kCqs:
    case kSrqs:
    case kSharedRegions:
      return {1 << 10};
    case kPds:
    case kAhs:
    case kMws:
      return {256};
    default:
      return {};
  }
}

// Returns the index of each limit that one unit of the resource counts against, and by how much.
std::array<std::pair<size_t, uint64_t>, 3> WeightsOf(Resource resource) {
  const Cost cost = CostOf(resource);
  return {{{static_cast<size_t>(resource), 1},
           {static_cast<size_t>(Resource::kObjectMemory), cost.bytes},
           {static_cast<size_t>(Resource::kDescriptors), cost.descriptors}}};
}

}  // namespace

uint64_t Quotas::Most(Resource resource) const {
  using enum Resource;
  uint64_t most = config::kUnlimited;
  const auto fit = [&](Resource limited, uint64_t taken, uint64_t each) {
    const auto i = static_cast<size_t>(limited);
    const uint64_t limit = std::min(limits_.per_user[i], limits_.overall[i]);
    if (each != 0) most = std::min(most, (limit - std::min(limit, taken)) / each);
  };
  Cost taken;
  for (const Resource needed : {kClients, kContexts, kPds, kCqs}) {
    taken.bytes += CostOf(needed).bytes;
    taken.descriptors += CostOf(needed).descriptors;
  }
  fit(resource, 0, 1);
  fit(kObjectMemory, taken.bytes, CostOf(resource).bytes);
  fit(kDescriptors, taken.descriptors, CostOf(resource).descriptors);
  if (resource == kQps || resource == kCqs || resource == kSrqs) {
    const auto page = static_cast<uint64_t>(getpagesize());
    fit(kRingMemory, std::bit_ceil(sizeof(abi::ContextArea)) + page, page);
  }
  return most;
}

std::optional<LimitReached> Quotas::Check(uid_t uid, Resource resource, uint64_t amount) {
  const auto user = used_by_user_.find(uid);
  for (const auto& [i, weight] : WeightsOf(resource)) {
    const auto fits = [more = amount * weight](uint64_t used, uint64_t most) {
      return more == 0 || (used <= most && more <= most - used);
    };
    const bool own_full =
        !fits(user != used_by_user_.end() ? user->second[i] : 0, limits_.per_user[i]);
    if (!own_full && fits(used_[i], limits_.overall[i])) continue;

    ++refusals_[i];
    const char* name = config::kResources[i].name;
    const std::string limit =
        absl::StrCat("limits.", own_full ? "per_user." : "overall.", name, " is ",
                     (own_full ? limits_.per_user : limits_.overall)[i]);
    Log(Severity::kWarning, "uid ", uid, " was refused: ", limit);
    return LimitReached(Resource(i) == Resource::kDescriptors ? EMFILE : ENOMEM,
                        std::generic_category(),
                        absl::StrCat("the limit on ", name, " is reached (", limit, ")"));
  }
  return std::nullopt;
}

bool Quotas::Admit(uid_t uid, Resource resource, uint64_t amount) {
  return !Check(uid, resource, amount);
}

void Quotas::Require(uid_t uid, Resource resource, uint64_t amount) {
  if (const auto refusal = Check(uid, resource, amount)) throw LimitReached(*refusal);
}

void Quotas::Add(uid_t uid, Resource resource, int64_t change) {
  config::Amounts& own = used_by_user_[uid];
  for (const auto& [i, weight] : WeightsOf(resource)) {
    own[i] += change * weight;
    used_[i] += change * weight;
  }
  if (own == config::Amounts{}) used_by_user_.erase(uid);
}

Charge& Charge::operator=(Charge&& other) noexcept {
  std::swap(quotas_, other.quotas_);
  std::swap(uid_, other.uid_);
  std::swap(resource_, other.resource_);
  std::swap(amount_, other.amount_);
  return *this;
}

void Charge::Add(int64_t change) {
  if (change == 0) return;
  if (change > 0) RequireRoom(change);
  quotas_->Add(uid_, resource_, change);
  amount_ += change;
}

}  // namespace verbsd::daemon
