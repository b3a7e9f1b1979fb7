#include "daemon/control/descriptor_screen.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>

namespace verbsd::daemon {
namespace {

// This asks no file system, so it cannot block.
bool IsMemfd(const UniqueFd& descriptor) { return fcntl(descriptor.get(), F_GET_SEALS) >= 0; }

bool IsInProc(const UniqueFd& descriptor) {
  struct statfs filesystem {};
  return fstatfs(descriptor.get(), &filesystem) == 0 && filesystem.f_type == PROC_SUPER_MAGIC;
}

}  // namespace

bool DescriptorScreen::Screen(std::vector<UniqueFd>& descriptors, const Client& client,
                              Charge& of_connection) {
  if (std::ranges::all_of(descriptors, IsMemfd)) return true;
  const auto screened = std::make_shared<std::vector<UniqueFd>>(descriptors.size());
  screened->swap(descriptors);
  const auto call = datapath::MakeBlockingCall([screened] {
    for (UniqueFd& descriptor : *screened) {
      if (!IsMemfd(descriptor) && !IsInProc(descriptor)) descriptor = {};
    }
  });
  if (threads_.Call(call)) {
    screened->swap(descriptors);
    return true;
  }
  const bool has_room = client.is_operator() || client.WithinQuota(Resource::kClients);
  stalled_.push_back({call, has_room
                                ? client.ChargeFor(Resource::kClients, client.is_operator() ? 0 : 1)
                                : std::move(of_connection)});
  Sweep();
  return has_room;
}

void DescriptorScreen::Sweep() {
  constexpr Duration kInterval = std::chrono::milliseconds(100);
  stalled_.remove_if([](const Stalled& stalled) { return !stalled.call->is_running(); });
  if (!stalled_.empty()) sweep_.ArmBy(Now() + kInterval);
}

}  // namespace verbsd::daemon
