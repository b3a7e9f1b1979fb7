#include <poll.h>
#include <sys/select.h>

#include "verbs_shim/memory/heap.h"
#include "verbs_shim/memory/shared_pages.h"
#include "verbs_shim/verbs/device.h"

// What the shim does when it is loaded, when the process forks, and when it exits.
namespace verbsd::shim {
namespace {

// The shim holds no lock across fork, since other libraries' fork handlers may call verbs. So the
// child resets each lock, which a thread that it does not have may hold.
void AfterForkInChild() {
  const int saved_errno = errno;
  ResetProcessInChild();
  LockedRegions::ResetInChild();
  ResetHeapsInChild();
  Checker::ResetInChild();
  ResumeSharingInChild();
  DropPrivateFdsInChild();
  OpenMemoryDescriptor();
  errno = saved_errno;
}

[[gnu::constructor]] void OnLoad() {
  const int saved_errno = errno;
  // dlsym is not safe in a signal handler, so make the wrappers that one may call use it now.
  poll(nullptr, 0, 0);
  select(-1, nullptr, nullptr, nullptr, nullptr);
  HoldLease();
  OpenMemoryDescriptor();  // A process that has changed its uid can no longer open it.
  pthread_atfork(SuspendSharing, ResumeSharingInParent, AfterForkInChild);
  errno = saved_errno;
}

[[gnu::destructor]] void OnExit() { Device::OnExit(); }

}  // namespace
}  // namespace verbsd::shim
