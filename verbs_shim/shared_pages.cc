#include "verbs_shim/shared_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <csignal>
#include <mutex>

#include "verbs_shim/mappings.h"

namespace verbsd::shim {

// Every registration in the process has one, since each is a way for a worker to write to memory.
struct Region : Allocated {
  Region* next = nullptr;
  Connection* connection = nullptr;
  uint32_t handle = 0;
  uint64_t start = 0;
  uint64_t end = 0;

  abi::PageRange moved;
  PrivateFd file;
  ino_t inode = 0;
  bool dont_fork = false;
};

namespace {

// Each holds one of the application's descriptors.
constexpr unsigned kMaxMovedRegions = 128;

constinit Mutex mutex;
constinit Region* regions = nullptr;
constinit std::atomic<unsigned> forks_under_way = 0;

bool IsEnabled() {
  const char* value = abi::Setting("VERBSD_SHARE_PAGES");
  return value != nullptr && std::strcmp(value, "1") == 0;
}

// Nothing may write to the pages while they are copied: no other thread, and no worker.
bool IsQuiet(abi::PageRange pages) {
  unsigned moved = 0;
  for (const Region* other = regions; other != nullptr; other = other->next) {
    if (other->start < pages.end && pages.begin < other->end) return false;
    if (other->moved.size() != 0) ++moved;
  }
  struct stat threads {};
  return moved < kMaxMovedRegions && stat("/proc/self/task", &threads) == 0 &&
         threads.st_nlink == 3;
}

bool IsMovable(abi::PageRange pages, bool& dont_fork) {
  const auto stack = reinterpret_cast<uint64_t>(__builtin_frame_address(0));
  const auto page = static_cast<uint64_t>(getpagesize());
  // A coroutine's stack is plain memory.
  if (stack >= pages.begin && stack < pages.end + 4 * page) return false;

  uint64_t covered = pages.begin;
  MappingReader reader(pages, true);
  for (Mapping mapping; reader.Next(mapping); covered = mapping.range.end) {
    if (covered == pages.begin) dont_fork = mapping.dont_fork;
    if (mapping.range.begin != covered || !mapping.plain || mapping.shared || mapping.special ||
        mapping.protection != (PROT_READ | PROT_WRITE) || mapping.dont_fork != dont_fork) {
      return false;
    }
  }
  return covered == pages.end;
}

// Raw system calls: to a library that hooks mmap, this would look like the region being freed.
bool Remap(const Region& region, abi::PageRange range, int protection, int flags, uint64_t offset) {
  if (syscall(SYS_mmap, range.begin, range.size(), protection, flags | MAP_FIXED, region.file.get(),
              offset) == -1) {
    return false;
  }
  if (region.dont_fork) syscall(SYS_madvise, range.begin, range.size(), MADV_DONTFORK);
  return true;
}

bool CopyToFile(int fd, abi::PageRange pages) {
  for (uint64_t done = 0; done < pages.size();) {
    const long copied = syscall(SYS_pwrite64, fd, pages.begin + done, pages.size() - done, done);
    if (copied <= 0) return false;
    done += static_cast<uint64_t>(copied);
  }
  return true;
}

void Share(Region& region) {
  const abi::PageRange pages = abi::WholePages(region.start, region.end - region.start);
  if (pages.size() == 0 || !IsQuiet(pages) || !IsMovable(pages, region.dont_fork)) return;
  region.file.Adopt(memfd_create(kSharedPagesName, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int fd = region.file.get();

  const bool moved = ftruncate(fd, static_cast<off_t>(pages.size())) == 0 &&
                     lseek(fd, 0, SEEK_END) >= 0 &&
                     fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 &&
                     CopyToFile(fd, pages) &&
                     Remap(region, pages, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, 0);
  if (!moved) return region.file.Close();
  region.moved = pages;
  region.inode = InodeOf(fd);
}

// Mapping the same file privately loses no write from another thread, where copying back would.
// The program may have unmapped some of the range since, so only what still has our file counts.
void Unshare(Region& region) {
  if (region.moved.size() != 0 && region.file.checked() >= 0) {
    MappingReader reader(region.moved, false);
    for (Mapping mapping; reader.Next(mapping);) {
      if (mapping.shared && mapping.inode == region.inode) {
        Remap(region, mapping.range, mapping.protection, MAP_PRIVATE, mapping.offset);
      }
    }
  }
  region.file.Close();
  region.moved = {};
}

void RemoveIf(auto matches) {
  for (Region** link = &regions; *link != nullptr;) {
    if (Region* region = *link; matches(*region)) {
      *link = region->next;
      Unshare(*region);
      delete region;
    } else {
      link = &region->next;
    }
  }
}

// The daemon must stop using its mapping before ours stops being the same memory.
void UnshareAll(Connection& connection) {
  bool told = false;
  for (Region* region = regions; region != nullptr; region = region->next) {
    if (region->connection != &connection || region->moved.size() == 0) continue;
    if (!std::exchange(told, true)) {
      Answer answer;
      connection.Call({.call = abi::Call::kUnsharePages}, {}, answer);
    }
    Unshare(*region);
  }
}

}  // namespace

PendingRegion::PendingRegion(Connection& connection, uint64_t start, uint64_t length,
                             bool may_share) {
  if (!IsEnabled()) return;
  region_ = new Region{.connection = &connection, .start = start, .end = start + length};
  if (region_ == nullptr) return;
  mutex.lock();
  if (may_share && forks_under_way == 0) Share(*region_);
}

PendingRegion::~PendingRegion() {
  if (region_ == nullptr) return;
  if (regions != region_) {
    Unshare(*region_);
    delete region_;
  }
  mutex.unlock();
}

int PendingRegion::shared_pages_fd() const { return region_ != nullptr ? region_->file.get() : -1; }

void PendingRegion::Confirm(uint32_t handle) {
  if (region_ == nullptr) return;
  region_->handle = handle;
  region_->next = std::exchange(regions, region_);
}

void ForgetRegion(const Connection& connection, uint32_t handle) {
  const std::lock_guard lock(mutex);
  RemoveIf([&](const Region& region) {
    return region.connection == &connection && region.handle == handle;
  });
}

void ForgetRegions(const Connection& connection) {
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex);
  RemoveIf([&](const Region& region) { return region.connection == &connection; });
}

void UnsharePagesBeforeFork() {
  const Uninterrupted uninterrupted;
  ++forks_under_way;
  const std::lock_guard lock(mutex);
  for (const Region* region = regions; region != nullptr; region = region->next) {
    if (region->moved.size() != 0) UnshareAll(*region->connection);
  }
}

void ResumeSharingInParent() { --forks_under_way; }

void ForgetPagesInChild() {
  regions = nullptr;
  forks_under_way = 0;
  mutex = {};
}

}  // namespace verbsd::shim
