#include "daemon/cm/port_space.h"

#include <algorithm>

#include "datapath/os/posix.h"
#include "protocol/refusal.h"

namespace verbsd::daemon {
namespace {

// Linux's default range.
constexpr uint32_t kFirstEphemeral = 32768;
constexpr uint32_t kEphemeralCount = 28232;
// The last pick stands, since only a listener on iWARP needs the port elsewhere too.
constexpr int kMaxPicks = 32;

}  // namespace

bool Binding::Covers(const wire::IpAddress& ip) const {
  if (!address.ip.is_unspecified()) return address.ip == ip;
  return address.ip.is_v4() ? ip.is_v4() : !(one_family && ip.is_v4());
}

bool PortSpace::Conflicts(const Binding& binding, bool exclusive) const {
  const auto found = by_service_.find(binding.service_id());
  return found != by_service_.end() &&
         std::ranges::any_of(found->second, [&](const Binding* other) {
           const bool shared =
               !exclusive && binding.reuse_address && other->reuse_address && !other->listening;
           return other != &binding && !shared &&
                  (other->Covers(binding.address.ip) || binding.Covers(other->address.ip));
         });
}

void PortSpace::PickPort(Binding& binding) const {
  const uint32_t start = Random() % kEphemeralCount;
  uint32_t tried = 0;
  do {
    if (tried == kEphemeralCount) Refuse(EADDRNOTAVAIL, "no port is free");
    binding.address.port =
        static_cast<uint16_t>(kFirstEphemeral + (start + tried++) % kEphemeralCount);
  } while (by_service_.contains(binding.service_id()));
}

void PortSpace::Bind(Binding& binding,
                     const std::function<bool(const SocketAddress&)>& is_taken_elsewhere) {
  if (binding.address.port != 0) {
    if (Conflicts(binding, false)) Refuse(EADDRINUSE, "port ", binding.address.port, " is in use");
  } else {
    for (int picks = 0; picks < kMaxPicks; ++picks) {
      PickPort(binding);
      if (!is_taken_elsewhere(binding.address)) break;
    }
  }
  by_service_[binding.service_id()].insert(&binding);
}

void PortSpace::Unbind(const Binding& binding) {
  const auto found = by_service_.find(binding.service_id());
  if (found == by_service_.end()) return;
  found->second.erase(&binding);
  if (found->second.empty()) by_service_.erase(found);
}

void PortSpace::Listen(Binding& binding) {
  if (Conflicts(binding, true)) Refuse(EADDRINUSE, "port ", binding.address.port, " is in use");
  binding.listening = true;
}

CmId* PortSpace::FindListener(uint64_t service_id, const wire::IpAddress& ip) const {
  const auto found = by_service_.find(service_id);
  if (found == by_service_.end()) return nullptr;
  for (const Binding* binding : found->second) {
    if (binding->listening && binding->Covers(ip)) return binding->owner;
  }
  return nullptr;
}

}  // namespace verbsd::daemon
