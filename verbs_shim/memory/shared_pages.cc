#include "verbs_shim/memory/shared_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <optional>

#include "verbs_shim/memory/mappings.h"
#include "verbs_shim/memory/write_barrier.h"

namespace verbsd::shim {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// Each MR with shared pages uses up one of the application's descriptors.
constexpr unsigned kMaxSharedRegions = 128;

// A mapping of the file can be grown with mremap, and must then find zeros, not the file's end.
constexpr uint64_t kSparseFileSize = uint64_t{1} << 46;

constinit std::atomic<unsigned> shared_regions = 0;
constinit std::atomic<unsigned> forks_under_way = 0;
constinit Mutex moving;

bool IsEnabled() {
  const char* value = abi::Setting("VERBSD_SHARE_PAGES");
  return value != nullptr && std::strcmp(value, "1") == 0;
}

// Whether only other threads can write the pages while they are copied: no worker through another
// MR, and not this thread through its stack, which for a coroutine is ordinary memory.
bool IsSafeToCopy(const LockedRegions& regions, abi::PageRange pages) {
  bool registered = false;
  regions.ForEach(pages, [&](const Region&) { registered = true; });
  const auto stack = reinterpret_cast<uint64_t>(__builtin_frame_address(0));
  const uint64_t margin = 4 * static_cast<uint64_t>(getpagesize());
  return !registered && (stack + margin < pages.begin || stack >= pages.end + margin);
}

// Whether it is memory such as malloc gives: anonymous, or shared earlier and now private again.
bool IsOrdinaryMemory(const abi::Vma& vma) {
  return !vma.shared && !vma.special && vma.protection == kReadWrite &&
         (vma.name.front() == '\0' || vma.is_named("[heap]") || vma.is_named("[anon:") ||
          vma.is_named("/memfd:verbsd-pages"));
}

bool IsMovable(abi::PageRange pages, bool& dont_fork) {
  uint64_t covered = pages.begin;
  const MemoryMap map(true);
  abi::VmaReader reader = map.Within(pages);
  for (abi::Vma vma; reader.Next(vma); covered = vma.range.end) {
    if (covered == pages.begin) dont_fork = vma.dont_fork;
    if (vma.range.begin != covered || vma.dont_fork != dont_fork) return false;
    if (!IsOrdinaryMemory(vma)) return false;
  }
  return covered == pages.end;
}

// Holds copies of a Region's fields: if the program has freed the MR's memory, the Region itself
// may lie in the pages that are being replaced. Both methods return an errno.
struct PageFile {
  explicit PageFile(const Region& region) : fd(region.file.get()), dont_fork(region.dont_fork) {}

  int Map(abi::PageRange range, int protection, int flags, uint64_t offset) const {
    if (RawSyscall(SYS_mmap, range.begin, range.size(), protection, flags | MAP_FIXED, fd,
                   offset) == -1) {
      return errno;
    }
    if (dont_fork) RawSyscall(SYS_madvise, range.begin, range.size(), MADV_DONTFORK);
    return 0;
  }

  // `call` is SYS_pread64 or SYS_pwrite64.
  int Copy(long call, abi::PageRange range, uint64_t offset) const {
    for (uint64_t done = 0; done < range.size();) {
      const long copied =
          RawSyscall(call, fd, range.begin + done, range.size() - done, offset + done);
      if (copied <= 0) return EIO;
      done += static_cast<uint64_t>(copied);
    }
    return 0;
  }

  int fd;
  bool dont_fork;
};

// Leaves the file offset at the sealed end, so that a stray write fails. Returns an errno.
int SizeAndSeal(int fd, uint64_t least) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const uint64_t size = std::min<uint64_t>(kSparseFileSize, limit.rlim_cur);
  if (size < least) return EFBIG;
  if (ftruncate(fd, static_cast<off_t>(size)) != 0 || lseek(fd, 0, SEEK_END) < 0) return errno;
  return fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 ? 0 : errno;
}

// Makes the pages anonymous memory again. A write during the copy would be lost. Returns an errno.
int CopyBack(const PageFile& file, const abi::Vma& vma) {
  if (vma.protection != kReadWrite) return EACCES;
  const int error = file.Map(vma.range, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, 0);
  return error != 0 ? error : file.Copy(SYS_pread64, vma.range, vma.offset);
}

// Uses copy-on-write, which loses no concurrent write. Once every page is copied it frees the
// memfd's pages, which would otherwise last for as long as any part of the memfd stayed mapped.
void MapPrivately(const PageFile& file, const abi::Vma& vma) {
  if (file.Map(vma.range, vma.protection, MAP_PRIVATE, vma.offset) == 0 &&
      RawSyscall(SYS_madvise, vma.range.begin, vma.range.size(), MADV_POPULATE_WRITE) == 0) {
    fallocate(file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(vma.offset),
              static_cast<off_t>(vma.range.size()));
  }
}

bool Move(const PageFile& file, abi::PageRange pages) {
  std::optional<WriteBarrier> barrier;
  if (HasOtherThreads() && !barrier.emplace(pages).holds()) return false;
  return file.Copy(SYS_pwrite64, pages, 0) == 0 &&
         file.Map(pages, kReadWrite, MAP_SHARED | MAP_POPULATE, 0) == 0;
}

void SharePages(Region& region) {
  const abi::PageRange pages = region.whole_pages;
  if (region.on_demand || pages.empty() || forks_under_way != 0 ||
      shared_regions >= kMaxSharedRegions || !IsSafeToCopy(LockedRegions(), pages) ||
      !IsMovable(pages, region.dont_fork)) {
    return;
  }
  region.file.Adopt(memfd_create("verbsd-pages", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const PageFile file(region);
  if (SizeAndSeal(file.fd, pages.size()) != 0 || !Move(file, pages)) return region.file.Close();
  region.file_inode = InodeOf(file.fd);
  ++shared_regions;
}

}  // namespace

PageMove::PageMove(Region& region) : enabled_(IsEnabled()) {
  if (!enabled_) return;
  moving.lock();
  SharePages(region);
}

PageMove::~PageMove() {
  if (enabled_) moving.unlock();
}

// The program may have remapped part of the range, so only VMAs that still map the memfd change.
void ReleaseSharedPages(const LockedRegions& regions, Region& region) {
  const ino_t inode = std::exchange(region.file_inode, 0);
  if (inode == 0) return;
  --shared_regions;
  if (region.file.GetChecked() < 0) return;
  const PageFile file(region);
  const bool safe_to_copy = IsSafeToCopy(regions, region.whole_pages) && !HasOtherThreads();
  const MemoryMap map;
  abi::VmaReader reader = map.Within(region.whole_pages);
  for (abi::Vma vma; reader.Next(vma);) {
    if (!vma.shared || vma.inode != inode) continue;
    if (!safe_to_copy || CopyBack(file, vma) != 0) MapPrivately(file, vma);
  }
  region.file.Close();
}

void UnsharePages(const LockedRegions& regions, Region& region) {
  if (region.file_inode == 0) return;
  // The daemon must stop using its mapping before this process's pages part from it.
  region.NotifyDaemon(abi::Call::kUnsharePages);
  ReleaseSharedPages(regions, region);
}

void UnsharePages(abi::PageRange range) {
  if (shared_regions == 0) return;
  const LockedRegions regions;
  regions.ForEach(range, [&](Region& region) { UnsharePages(regions, region); });
}

void SuspendSharing() {
  ++forks_under_way;
  moving.lock();
  moving.unlock();
  UnsharePages();
}

void ResumeSharingInParent() { --forks_under_way; }

void ResumeSharingInChild() {
  forks_under_way = shared_regions = 0;
  moving = {};
}

}  // namespace verbsd::shim
