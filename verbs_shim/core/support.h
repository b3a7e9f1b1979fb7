#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

#include "verbs_shim/core/uninterrupted.h"

// These are null unless the program has ThreadSanitizer.
extern "C" [[gnu::weak]] void __tsan_acquire(void* address);
extern "C" [[gnu::weak]] void __tsan_release(void* address);

// Small utilities. The shim is loaded into any program, so it must not need the C++ runtime.
namespace verbsd::shim {

// Gives the function that a wrapper hides, which is libc's or another preloaded library's.
// If libc has several versions of it, dlsym may find the oldest, so a second argument names one.
#define VERBSD_NEXT(name, ...)                                    \
  ([] {                                                           \
    static constinit std::atomic<void*> cache;                    \
    return reinterpret_cast<decltype(&::name)>(                   \
        shim::FindNext(cache, #name __VA_OPT__(, ) __VA_ARGS__)); \
  }())

// Calls stat or one of its kin. Before glibc 2.33 there is only `old_name`, whose first argument is
// the version of the structure. 0 is the kernel's.
#define VERBSD_NEXT_STAT(name, old_name, ...)                                                 \
  ([&] {                                                                                      \
    const auto current = VERBSD_NEXT(name);                                                   \
    return current != nullptr ? current(__VA_ARGS__) : VERBSD_NEXT(old_name)(0, __VA_ARGS__); \
  }())

// Returns null if this libc lacks the function. The cache then points to itself.
inline void* FindNext(std::atomic<void*>& cache, const char* name, const char* version = nullptr) {
  void* function = cache.load(std::memory_order_relaxed);
  if (function != nullptr) return function != &cache ? function : nullptr;
  if (version != nullptr) function = dlvsym(RTLD_NEXT, name, version);
  if (function == nullptr) function = dlsym(RTLD_NEXT, name);
  // A lookup that succeeds clears the error, which the program must not take for its own.
  if (function == nullptr) (void)dlsym(RTLD_NEXT, "free");
  cache.store(function != nullptr ? function : &cache, std::memory_order_relaxed);
  return function;
}

inline auto* NextSyscall() { return VERBSD_NEXT(syscall); }

// Bypasses the shim's wrappers and other libraries' memory hooks, which would take the shim's own
// changes to a mapping for the application's, and invalidate an MR.
long RawSyscall(long number, auto... arguments) {
  return NextSyscall()(number, static_cast<long>(arguments)...);
}

inline int FailWith(int error) {
  errno = error;
  return -1;
}

// Reads a T at `offset`, and fills with zeros whatever lies beyond the end of `bytes`.
template <typename T>
T Load(std::span<const uint8_t> bytes, size_t offset = 0) {
  T value{};
  if (offset < bytes.size()) {
    std::memcpy(&value, bytes.data() + offset, std::min(sizeof value, bytes.size() - offset));
  }
  return value;
}

template <typename T>
std::span<const uint8_t> BytesOf(const T& value) {
  return {reinterpret_cast<const uint8_t*>(&value), sizeof value};
}

// A base class whose `new` uses calloc, and returns null when memory has run out.
struct NoThrowNew {
  static void* operator new(size_t size) noexcept { return std::calloc(1, size); }
  static void operator delete(void* object) { std::free(object); }
};

class Mutex {
 public:
  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
};

// Guards a work queue or a CQ. A waiter yields, since the holder may be waiting for the same core.
// ThreadSanitizer sees the shim's calls to memcpy but not its atomics, so it is told of the lock.
class SpinLock {
 public:
  void lock() {
    for (unsigned spins = 1; held_.exchange(true, std::memory_order_acquire); ++spins) {
      if (spins % 128 == 0) sched_yield();
    }
    if (__tsan_acquire != nullptr) [[unlikely]]
      __tsan_acquire(this);
  }
  void unlock() {
    if (__tsan_release != nullptr) [[unlikely]]
      __tsan_release(this);
    held_.store(false, std::memory_order_release);
  }

 private:
  std::atomic<bool> held_ = false;
};

// A sparse array of pointers. Readers neither lock nor allocate. The caller serialises writers.
template <typename T, size_t Capacity>
class Table {
 public:
  T* Get(size_t index) const {
    if (index >= Capacity) return nullptr;
    const Page* page = pages_[index / kPageSize].load(std::memory_order_acquire);
    return page != nullptr ? page->entries[index % kPageSize].load(std::memory_order_acquire)
                           : nullptr;
  }

  // Returns an errno.
  int Set(size_t index, T* value) {
    if (index >= Capacity) return ENOMEM;
    std::atomic<Page*>& page = pages_[index / kPageSize];
    if (page.load() == nullptr) page.store(new Page);
    if (page.load() == nullptr) return ENOMEM;
    page.load()->entries[index % kPageSize].store(value, std::memory_order_release);
    return 0;
  }

  void ForEach(auto visit) const {
    for (size_t first = 0; first < Capacity; first += kPageSize) {
      if (pages_[first / kPageSize].load() == nullptr) continue;
      for (size_t index = first; index < first + kPageSize; ++index) {
        if (T* value = Get(index)) visit(index, value);
      }
    }
  }

  // There is no destructor, so that a global table still works while the process exits.
  void DeleteAll() {
    ForEach([](size_t, T* value) { delete value; });
    for (std::atomic<Page*>& page : pages_) delete page.exchange(nullptr);
  }

 private:
  static constexpr size_t kPageSize = 1024;

  struct Page : NoThrowNew {
    std::array<std::atomic<T*>, kPageSize> entries;
  };

  std::array<std::atomic<Page*>, Capacity / kPageSize> pages_{};
};

}  // namespace verbsd::shim
