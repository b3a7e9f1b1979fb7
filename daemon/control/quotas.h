#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <utility>

#include "config/limits.h"

namespace verbsd::daemon {

using config::Resource;

// How much of each resource each user holds, and the limits on that. Lowering a limit takes nothing
// away: it only refuses more.
class Quotas {
 public:
  explicit Quotas(const config::Limits& limits) : limits_(limits) {}

  const config::Limits& limits() const { return limits_; }
  const config::Amounts& used() const { return used_; }
  const std::map<uid_t, config::Amounts>& used_by_user() const { return used_by_user_; }
  const config::Amounts& refusals() const { return refusals_; }

  // A no is counted, and logged with the key to raise.
  bool Admit(uid_t uid, Resource resource, uint64_t amount = 1);
  void Add(uid_t uid, Resource resource, int64_t change);

 private:
  const config::Limits& limits_;
  config::Amounts used_{};
  std::map<uid_t, config::Amounts> used_by_user_;
  config::Amounts refusals_{};
};

// So much of a resource, held against a user for as long as this lives.
class Charge {
 public:
  Charge() = default;
  // Starts with nothing.
  Charge(Quotas& quotas, uid_t uid, Resource resource)
      : quotas_(&quotas), uid_(uid), resource_(resource) {}
  Charge(Charge&& other) noexcept { *this = std::move(other); }
  Charge& operator=(Charge&& other) noexcept;
  ~Charge();

  // Both refuse with ENOMEM to go past a limit.
  void RequireRoom(uint64_t amount) const;
  void Add(int64_t change);

 private:
  Quotas* quotas_ = nullptr;
  uid_t uid_ = 0;
  Resource resource_{};
  int64_t amount_ = 0;
};

}  // namespace verbsd::daemon
