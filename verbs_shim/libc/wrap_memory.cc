#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdarg>
#include <tuple>

#include "verbs_shim/memory/heap.h"
#include "verbs_shim/memory/mappings.h"
#include "verbs_shim/memory/revocation.h"
#include "verbs_shim/memory/shared_pages.h"
#include "verbs_shim/verbs/device.h"

// Wrappers for libc's functions that can unmap or replace an MR's pages. In each helper, `next`
// makes the program's call and returns what the system call would.
namespace verbsd::shim {
namespace {

using abi::PageRange;
using abi::PagesTouchedBy;

constexpr long kFailed = -1;
constexpr int kAdviceDontNeedLocked = 24;

uint64_t Address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }
long Result(const void* pointer) { return reinterpret_cast<long>(pointer); }
void* Pointer(long result) { return reinterpret_cast<void*>(result); }

void CheckRelease(const char* call, PageRange bytes) {
  if (Checker::is_watching_buffers()) Checker::OnRelease(call, bytes);
}

long Unmap(PageRange pages, auto next) {
  CheckRelease("munmap", pages);
  const Revocation revocation(pages);
  const long result = next();
  if (result == kFailed) revocation.RestoreAll();
  return result;
}

// If the kernel finds free addresses within an MR, a call that bypassed the shim unmapped them.
// The daemon may have written to the new pages before it was told. Private anonymous ones are
// discarded, which makes them zero again. With a device's pages, that could break the mapping.
long Map(uint64_t address, size_t size, long flags, auto next) {
  if ((flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED) {
    return Unmap(PagesTouchedBy(address, size), next);
  }
  const long result = next();
  if (result != kFailed && Revoke(PagesTouchedBy(result, size)) &&
      (flags & (MAP_TYPE | MAP_ANONYMOUS)) == (MAP_PRIVATE | MAP_ANONYMOUS)) {
    RawSyscall(SYS_madvise, result, size, MADV_DONTNEED);
  }
  return result;
}

long Remap(uint64_t from, size_t old_size, size_t new_size, long flags, uint64_t to, auto next) {
  const PageRange old_pages = PagesTouchedBy(from, old_size);
  const PageRange in_place = PagesTouchedBy(from, new_size);
  const bool may_move =
      (flags & MREMAP_MAYMOVE) && (flags != MREMAP_MAYMOVE || in_place.end > old_pages.end);
  UnsharePages(old_pages);
  const Revocation source(may_move ? old_pages : PageRange{in_place.end, old_pages.end});
  const Revocation target((flags & MREMAP_FIXED) ? PagesTouchedBy(to, new_size) : PageRange{});
  const long result = next();
  if (result == kFailed) {
    target.RestoreAll();
    source.RestoreAll();
  } else if (static_cast<uint64_t>(result) == from) {
    source.Restore(in_place);
    CheckRelease("mremap", {in_place.end, old_pages.end});
    Revoke({old_pages.end, in_place.end});
  } else {
    CheckRelease("mremap", old_pages);
    Revoke(PagesTouchedBy(result, new_size));
  }
  return result;
}

bool IsRegistered(PageRange pages) {
  bool found = false;
  LockedRegions().ForEach(pages, [&](const Region& region) {
    found |= !region.on_demand && !region.remaining.Intersection(pages).empty();
  });
  return found;
}

// A shared mapping gets the same pages back after MADV_DONTNEED, and a private one gets new ones.
bool IsAllShared(PageRange pages) {
  const MemoryMap map;
  abi::VmaReader reader = map.Within(pages);
  for (abi::Vma vma; reader.Next(vma);) {
    if (!vma.shared) return false;
  }
  return true;
}

long Advise(PageRange pages, long advice, auto next) {
  const bool drops = advice == MADV_DONTNEED || advice == kAdviceDontNeedLocked;
  if (!HasRegions() || (!drops && advice != MADV_REMOVE)) return next();
  UnsharePages(pages);
  if (drops && (!IsRegistered(pages) || IsAllShared(pages))) return next();
  const Revocation revocation(pages);
  const long result = next();
  // ENOMEM says that the range has a hole, and the advice was taken for the rest.
  if (result == kFailed && errno != ENOMEM) revocation.RestoreAll();
  return result;
}

// Returns once no access to an on-demand MR can still rely on these pages' former protection.
long Protect(PageRange pages, auto next) {
  const long result = next();
  if (!HasRegions()) return result;
  LockedRegions().ForEach(pages, [](const Region& region) {
    if (region.on_demand) region.NotifyDaemon(abi::Call::kAwaitAccesses);
  });
  return result;
}

long Attach(long segment, uint64_t address, long flags, auto next) {
  shmid_ds status{};
  if (!HasRegions() || shmctl(static_cast<int>(segment), IPC_STAT, &status) != 0) return next();
  return Map(address, status.shm_segsz, MAP_SHARED | ((flags & SHM_REMAP) ? MAP_FIXED : 0), next);
}

// shmdt unmaps each remaining piece of the segment that was attached at this address.
long Detach(uint64_t address, auto next) {
  if (!HasRegions()) return next();
  const MemoryMap map;
  abi::VmaReader reader = map.Within({address, UINT64_MAX});
  for (abi::Vma vma; reader.Next(vma);) {
    if (!vma.is_named("/SYSV") || vma.offset != vma.range.begin - address) continue;
    CheckRelease("shmdt", vma.range);
    const Revocation revocation(vma.range);
  }
  return next();
}

uint64_t KernelBreak() { return RawSyscall(SYS_brk, 0); }

long MoveBreak(uint64_t to, auto next) {
  if (!HasRegions() || to == 0) return next();
  const uint64_t from = KernelBreak();
  const Revocation revocation({PagesTouchedBy(0, to).end, PagesTouchedBy(0, from).end});
  const long result = next();
  if (to < from && KernelBreak() == from) revocation.RestoreAll();
  return result;
}

// A child must not share its parent's pages, and clone and _Fork run no fork handlers.
long Clone(uint64_t flags, auto next) {
  if (flags & CLONE_VM) return next();
  SuspendSharing();
  const long result = next();
  result == 0 ? ResumeSharingInChild() : ResumeSharingInParent();
  return result;
}

long SystemCall(long number, const std::array<long, 6>& arguments, auto next) {
  const auto [first, second, third, fourth, fifth, sixth] = arguments;
  switch (number) {
    case SYS_mmap:
      return Map(first, second, fourth, next);
    case SYS_munmap:
      return Unmap(PagesTouchedBy(first, second), next);
    case SYS_mremap:
      return Remap(first, second, third, static_cast<int>(fourth), fifth, next);
    case SYS_madvise:
      return Advise(PagesTouchedBy(first, second), static_cast<int>(third), next);
    case SYS_mprotect:
      return Protect(PagesTouchedBy(first, second), next);
    case SYS_shmat:
      return Attach(first, second, third, next);
    case SYS_shmdt:
      return Detach(first, next);
    case SYS_brk:
      return MoveBreak(first, next);
    case SYS_clone:
      return Clone(first, next);
    default:
      return next();
  }
}

void ResolveAndFree(void* block) noexcept;
constinit std::atomic<decltype(&free)> next_free = ResolveAndFree;

auto* NextRealloc() { return VERBSD_NEXT(realloc); }

// dlsym may free something of its own, which is then left allocated. realloc is found now as well:
// dlerror calls it, and before glibc 2.34 a lookup at that moment would crash.
void ResolveAndFree(void* block) noexcept {
  [[gnu::tls_model("initial-exec")]] static constinit thread_local bool resolving = false;
  if (std::exchange(resolving, true)) return;
  NextRealloc();
  next_free = VERBSD_NEXT(free);
  next_free.load()(block);
}

void CheckBlock(const char* call, void* block) {
  if (!Checker::is_watching_buffers() || block == nullptr) return;
  Checker::OnRelease(call, {Address(block), Address(block) + malloc_usable_size(block)});
}

// Out of line, so that `free` is only a test and a jump in a process that has no MR.
[[gnu::noinline]] void FreeAndRevoke(void* block) {
  CheckBlock("free", block);
  const HeapBlock freed(block);
  const Revocation revocation(freed.own_mapping());
  next_free.load(std::memory_order_relaxed)(block);
  freed.CheckHeaps();
}

// dlsym is not safe in a signal handler or within an allocator, so call it now.
[[gnu::constructor]] void ResolveMemoryFunctions() {
  const int saved_errno = errno;
  ResolveAndFree(nullptr);
  syscall(SYS_getpid);
  errno = saved_errno;
}

}  // namespace
}  // namespace verbsd::shim

using namespace verbsd;
using shim::Address, shim::Pointer, shim::Result;

// UCX, libfabric and Open MPI find these functions with dlsym and patch their code, to see malloc's
// internal calls too. They must find libc's. So the wrappers have a symbol version that is not the
// default: the dynamic linker binds programs' calls to it, but dlsym skips it.
#define VERBSD_HIDE_FROM_DLSYM(name) \
  __asm__(".symver " #name ", " #name "@" VERBSD_LIBC_BASE_VERSION ", remove");

#pragma GCC visibility push(default)
extern "C" {

#define VERBSD_WRAP_MMAP(name)                                                        \
  void* name(void* address, size_t size, int protection, int flags, int fd,           \
             off_t offset) noexcept {                                                 \
    if (void* ring = shim::Device::BlankRing(fd, size, flags)) return ring;           \
    return Pointer(shim::Map(Address(address), size, flags, [&] {                     \
      return Result(VERBSD_NEXT(name)(address, size, protection, flags, fd, offset)); \
    }));                                                                              \
  }                                                                                   \
  VERBSD_HIDE_FROM_DLSYM(name)
VERBSD_WRAP_MMAP(mmap)
VERBSD_WRAP_MMAP(mmap64)

int munmap(void* address, size_t size) noexcept {
  return static_cast<int>(shim::Unmap(abi::PagesTouchedBy(Address(address), size),
                                      [&] { return VERBSD_NEXT(munmap)(address, size); }));
}
VERBSD_HIDE_FROM_DLSYM(munmap)

void* mremap(void* from, size_t old_size, size_t new_size, int flags, ...) noexcept {
  va_list rest;
  va_start(rest, flags);
  void* to = (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  return Pointer(shim::Remap(Address(from), old_size, new_size, flags, Address(to), [&] {
    return Result(VERBSD_NEXT(mremap)(from, old_size, new_size, flags, to));
  }));
}
VERBSD_HIDE_FROM_DLSYM(mremap)

int madvise(void* address, size_t size, int advice) noexcept {
  const auto next = [&] { return VERBSD_NEXT(madvise)(address, size, advice); };
  return static_cast<int>(shim::Advise(abi::PagesTouchedBy(Address(address), size), advice, next));
}
VERBSD_HIDE_FROM_DLSYM(madvise)

int mprotect(void* address, size_t size, int protection) noexcept {
  const auto next = [&] { return VERBSD_NEXT(mprotect)(address, size, protection); };
  return static_cast<int>(shim::Protect(abi::PagesTouchedBy(Address(address), size), next));
}
VERBSD_HIDE_FROM_DLSYM(mprotect)

void* shmat(int segment, const void* address, int flags) noexcept {
  const auto next = [&] { return Result(VERBSD_NEXT(shmat)(segment, address, flags)); };
  return Pointer(shim::Attach(segment, Address(address), flags, next));
}
VERBSD_HIDE_FROM_DLSYM(shmat)

int shmdt(const void* address) noexcept {
  const auto next = [&] { return VERBSD_NEXT(shmdt)(address); };
  return static_cast<int>(shim::Detach(Address(address), next));
}
VERBSD_HIDE_FROM_DLSYM(shmdt)

int brk(void* end) noexcept {
  return static_cast<int>(shim::MoveBreak(Address(end), [&] { return VERBSD_NEXT(brk)(end); }));
}
VERBSD_HIDE_FROM_DLSYM(brk)

void* sbrk(intptr_t change) noexcept {
  const auto next = [&] { return Result(VERBSD_NEXT(sbrk)(change)); };
  return Pointer(change < 0 ? shim::MoveBreak(shim::KernelBreak() + change, next) : next());
}
VERBSD_HIDE_FROM_DLSYM(sbrk)

int clone(int (*run)(void*), void* stack, int flags, void* argument, ...) noexcept {
  va_list rest;
  va_start(rest, argument);
  const std::array more{va_arg(rest, void*), va_arg(rest, void*), va_arg(rest, void*)};
  va_end(rest);
  return static_cast<int>(shim::Clone(static_cast<unsigned>(flags), [&] {
    return VERBSD_NEXT(clone)(run, stack, flags, argument, more[0], more[1], more[2]);
  }));
}

// glibc has this from 2.34. On an older one, a program that looks it up finds only ours.
pid_t _Fork() noexcept {
  const auto next = VERBSD_NEXT(_Fork);
  return next != nullptr ? static_cast<pid_t>(shim::Clone(0, next)) : fork();
}

// The libraries that patch the functions above make their system calls through this one.
long syscall(long number, ...) noexcept {
  va_list rest;
  va_start(rest, number);
  std::array<long, 6> arguments{};
  for (long& argument : arguments) argument = va_arg(rest, long);
  va_end(rest);
  const auto next = [&] {
    return std::apply([&](auto... each) { return shim::RawSyscall(number, each...); }, arguments);
  };
  return shim::HasRegions() ? shim::SystemCall(number, arguments, next) : next();
}

void free(void* block) noexcept {
  if (shim::HasRegions()) return shim::FreeAndRevoke(block);
  shim::next_free.load(std::memory_order_relaxed)(block);
}

void* realloc(void* block, size_t size) noexcept {
  if (!shim::HasRegions()) return shim::NextRealloc()(block, size);
  shim::CheckBlock("realloc", block);
  const shim::HeapBlock before(block);
  const abi::PageRange mapping = before.own_mapping();
  const uint64_t new_end = abi::PagesTouchedBy(Address(block), size).end;
  const bool shrinks = size != 0 && new_end < mapping.end;
  if (!mapping.empty()) shim::UnsharePages(mapping);
  const shim::Revocation revocation(shrinks ? abi::PageRange{new_end, mapping.end} : mapping);
  void* const result = shim::NextRealloc()(block, size);
  if (result == block) revocation.Restore(shim::HeapBlock(result).own_mapping());
  if (result == nullptr && size != 0) revocation.RestoreAll();
  before.CheckHeaps();
  return result;
}

int malloc_trim(size_t pad) noexcept {
  const int result = VERBSD_NEXT(malloc_trim)(pad);
  shim::CheckMainHeap();
  return result;
}

}  // extern "C"
#pragma GCC visibility pop
