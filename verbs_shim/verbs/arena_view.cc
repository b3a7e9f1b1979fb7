#include "verbs_shim/verbs/arena_view.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <bit>
#include <memory>
#include <mutex>

namespace verbsd::shim {

ArenaView::~ArenaView() {
  while (newest_ != nullptr) {
    if (fork_generation_ == fork_generation) {
      RawSyscall(SYS_munmap, reinterpret_cast<long>(newest_->data), newest_->size);
    }
    delete std::exchange(newest_, newest_->older);
  }
}

void* ArenaView::Map(uint64_t offset, size_t size) {
  const std::lock_guard lock(mutex_);
  for (const Window* window = newest_; window != nullptr; window = window->older) {
    if (offset >= window->offset && offset + size <= window->offset + window->size) {
      return window->data + (offset - window->offset);
    }
  }
  // Each window is as large as all the arena before it. The daemon rounds a block up to a power of
  // two, and may later give all of that to another queue.
  const size_t length = std::max(offset, std::bit_ceil(size));
  std::unique_ptr<Window> window(new Window);
  if (window == nullptr) return nullptr;
  const long start = RawSyscall(SYS_mmap, 0, length, PROT_READ | PROT_WRITE, MAP_SHARED,
                                arena_.GetChecked(), offset);
  if (start == -1) return nullptr;
  RawSyscall(SYS_madvise, start, length, MADV_DONTFORK);
  *window = {{}, newest_, offset, length, reinterpret_cast<uint8_t*>(start)};
  newest_ = window.release();
  return newest_->data;
}

}  // namespace verbsd::shim
