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

std::shared_ptr<datapath::BlockingCall> DescriptorScreen::Screen(
    const std::shared_ptr<std::vector<UniqueFd>>& descriptors) {
  if (std::ranges::all_of(*descriptors, IsMemfd)) return nullptr;
  const auto call = datapath::MakeBlockingCall([descriptors] {
    for (UniqueFd& descriptor : *descriptors) {
      if (!IsMemfd(descriptor) && !IsInProc(descriptor)) descriptor = {};
    }
  });
  return threads_.Call(call) ? nullptr : call;
}

}  // namespace verbsd::daemon
