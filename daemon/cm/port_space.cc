#include "daemon/cm/port_space.h"

#include "datapath/os/posix.h"
#include "protocol/failure.h"

namespace verbsd::daemon {
namespace {

// This is the default of Linux's ip_local_port_range.
constexpr uint32_t kFirstEphemeral = 32768;
constexpr uint32_t kEphemeralCount = 28232;
// The last pick is kept even if TCP has that port, since only an iWARP listener needs both.
constexpr int kMaxPicks = 32;

}  // namespace

bool Binding::Covers(const wire::IpAddress& ip) const {
  if (!address.ip.is_unspecified()) return address.ip == ip;
  return address.ip.is_v4() ? ip.is_v4() : !(afonly && ip.is_v4());
}

void PortSpace::RequireFree(const Binding& binding, bool may_share) const {
  const auto found = by_service_.find(binding.service_id());
  if (found == by_service_.end()) return;
  for (const Binding* other : found->second) {
    if (other == &binding || (may_share && other->reuse_address && !other->listening)) continue;
    if (!binding.Overlaps(*other)) continue;
    // Linux's RDMA CM, unlike its sockets, has another errno for a conflict with a wildcard.
    const bool wildcard = binding.address.ip.is_unspecified() || other->address.ip.is_unspecified();
    Refuse(wildcard ? EADDRNOTAVAIL : EADDRINUSE, "port ", binding.address.port, " is in use");
  }
}

void PortSpace::PickPort(Binding& binding) const {
  const uint32_t start = Random() % kEphemeralCount;
  for (uint32_t i = 0; i < kEphemeralCount; ++i) {
    binding.address.port = static_cast<uint16_t>(kFirstEphemeral + (start + i) % kEphemeralCount);
    if (!by_service_.contains(binding.service_id())) return;
  }
  Refuse(EADDRNOTAVAIL, "no port is free");
}

void PortSpace::Bind(Binding& binding,
                     const std::function<bool(const SocketAddress&)>& is_taken_elsewhere) {
  if (binding.address.port != 0) {
    RequireFree(binding, binding.reuse_address);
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
  RequireFree(binding, /*may_share=*/false);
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
