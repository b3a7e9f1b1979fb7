// This library is preloaded into a daemon, and keeps the number of bytes that it has allocated in
// the file $VERBSD_TEST_HEAP. Unlike the resident size, that is exact, and falls with every free.

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>

// These names reach glibc's allocator without dlsym, which itself allocates.
extern "C" {
void* LibcMalloc(size_t size) asm("__libc_malloc");
void* LibcCalloc(size_t count, size_t size) asm("__libc_calloc");
void* LibcRealloc(void* block, size_t size) asm("__libc_realloc");
void* LibcMemalign(size_t alignment, size_t size) asm("__libc_memalign");
void LibcFree(void* block) asm("__libc_free");
}

namespace {

std::atomic<uint64_t>& Total() {
  static auto* const total = [] {
    const int file = open(std::getenv("VERBSD_TEST_HEAP"), O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (file < 0 || ftruncate(file, sizeof(uint64_t)) != 0) std::abort();
    void* mapped = mmap(nullptr, sizeof(uint64_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return static_cast<std::atomic<uint64_t>*>(mapped);
  }();
  return *total;
}

void* Counted(void* block) {
  Total() += malloc_usable_size(block);
  return block;
}

void* Uncounted(void* block) {
  Total() -= malloc_usable_size(block);
  return block;
}

}  // namespace

void* malloc(size_t size) noexcept { return Counted(LibcMalloc(size)); }

void* calloc(size_t count, size_t size) noexcept { return Counted(LibcCalloc(count, size)); }

void* realloc(void* block, size_t size) noexcept {
  return Counted(LibcRealloc(Uncounted(block), size));
}

void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return Counted(LibcMemalign(alignment, size));
}

int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  *block = aligned_alloc(alignment, size);
  return *block != nullptr ? 0 : ENOMEM;
}

void free(void* block) noexcept { LibcFree(Uncounted(block)); }
