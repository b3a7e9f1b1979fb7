#include "daemon/control/quotas.h"

#include "datapath/os/log.h"
#include "protocol/failure.h"

namespace verbsd::daemon {

bool Quotas::Admit(uid_t uid, Resource resource, uint64_t amount) {
  const auto i = static_cast<size_t>(resource);
  const auto user = used_by_user_.find(uid);
  const uint64_t own = user != used_by_user_.end() ? user->second[i] : 0;
  const auto fits = [amount](uint64_t used, uint64_t most) {
    return used <= most && amount <= most - used;
  };
  const bool own_full = !fits(own, limits_.per_user[i]);
  if (!own_full && fits(used_[i], limits_.overall[i])) return true;
  ++refusals_[i];
  Log(Severity::kWarning, "uid ", uid, " was refused: limits.", own_full ? "per_user." : "overall.",
      config::kResources[i].name, " is ", (own_full ? limits_.per_user : limits_.overall)[i]);
  return false;
}

void Quotas::Add(uid_t uid, Resource resource, int64_t change) {
  const auto i = static_cast<size_t>(resource);
  config::Amounts& own = used_by_user_[uid];
  own[i] += change;
  used_[i] += change;
  if (own == config::Amounts{}) used_by_user_.erase(uid);
}

Charge& Charge::operator=(Charge&& other) noexcept {
  std::swap(quotas_, other.quotas_);
  std::swap(uid_, other.uid_);
  std::swap(resource_, other.resource_);
  std::swap(amount_, other.amount_);
  return *this;
}

void Charge::RequireRoom(uint64_t amount) const {
  if (!quotas_->Admit(uid_, resource_, amount)) {
    Refuse(ENOMEM, "the limit on ", config::kResources[static_cast<size_t>(resource_)].name,
           " is reached");
  }
}

void Charge::Add(int64_t change) {
  if (change == 0) return;
  if (change > 0) RequireRoom(change);
  quotas_->Add(uid_, resource_, change);
  amount_ += change;
}

}  // namespace verbsd::daemon
