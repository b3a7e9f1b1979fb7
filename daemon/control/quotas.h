#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <system_error>
#include <utility>

#include "config/limits.h"

namespace verbsd::daemon {

using config::Resource;

// The refusal of a request that would exceed a configured limit. It has been counted and logged.
class LimitReached : public std::system_error {
  using std::system_error::system_error;
};

// Each user's usage of each resource, and the limits on it. Lowering a limit takes nothing away
// from a user who is over it, and only refuses further requests. An object counts against the limit
// on its own kind, and against those on the daemon's memory and descriptors.
class Quotas {
 public:
  explicit Quotas(const config::Limits& limits) : limits_(limits) {}

  const config::Limits& limits() const { return limits_; }
  void set_limits(const config::Limits& limits) { limits_ = limits; }
  const config::Amounts& used() const { return used_; }
  const std::map<uid_t, config::Amounts>& used_by_user() const { return used_by_user_; }
  const config::Amounts& refusals() const { return refusals_; }

  // Returns how many of an object, in its smallest size, the limits allow a user who holds nothing
  // else but the context, PD and CQ that it needs.
  uint64_t Most(Resource resource) const;
  // Returns whether `amount` more is within the limits. If not, it counts and logs the refusal.
  bool Admit(uid_t uid, Resource resource, uint64_t amount = 1);
  // Like Admit, but throws LimitReached.
  void Require(uid_t uid, Resource resource, uint64_t amount);
  void Add(uid_t uid, Resource resource, int64_t change);

 private:
  std::optional<LimitReached> Check(uid_t uid, Resource resource, uint64_t amount);

  config::Limits limits_;
  config::Amounts used_{};
  std::map<uid_t, config::Amounts> used_by_user_;
  config::Amounts refusals_{};
};

// An amount of a resource that counts against a user's quota until this object is destroyed.
class Charge {
 public:
  Charge() = default;
  Charge(Quotas& quotas, uid_t uid, Resource resource)
      : quotas_(&quotas), uid_(uid), resource_(resource) {}
  Charge(Charge&& other) noexcept { *this = std::move(other); }
  Charge& operator=(Charge&& other) noexcept;
  ~Charge() {
    if (amount_ != 0) quotas_->Add(uid_, resource_, -amount_);
  }

  int64_t amount() const { return amount_; }
  // These throw LimitReached if the increase would exceed a limit.
  void RequireRoom(uint64_t amount) const { quotas_->Require(uid_, resource_, amount); }
  void Add(int64_t change);

 private:
  Quotas* quotas_ = nullptr;
  uid_t uid_ = 0;
  Resource resource_{};
  int64_t amount_ = 0;
};

}  // namespace verbsd::daemon
