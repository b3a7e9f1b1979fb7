#include "verbs_shim/check/buffers.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <new>

#include <boost/container_hash/hash.hpp>

#include "verbs_shim/core/process.h"

namespace verbsd::shim {
namespace {

constinit Mutex check_mutex;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool holds_check_mutex = false;

}  // namespace

CheckLock::CheckLock() {
  holds_check_mutex = true;
  check_mutex.lock();
}

CheckLock::~CheckLock() {
  check_mutex.unlock();
  holds_check_mutex = false;
  errno = saved_errno_;
}

bool CheckLock::is_held_by_this_thread() { return holds_check_mutex; }

void CheckLock::ResetInChild() { check_mutex = {}; }

Buffers::~Buffers() {
  while (newest_slab_ != nullptr) {
    RawSyscall(SYS_munmap,
               reinterpret_cast<long>(std::exchange(newest_slab_, newest_slab_->previous)),
               sizeof(Slab));
  }
}

Use* Buffers::New() {
  if (spare_.empty()) {
    const long memory = RawSyscall(SYS_mmap, 0, sizeof(Slab), PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == -1) return nullptr;
    newest_slab_ = new (reinterpret_cast<void*>(memory)) Slab{newest_slab_};
    for (Use& use : newest_slab_->uses) spare_.push_back(use);
  }
  Use& use = spare_.front();
  spare_.pop_front();
  return &use;
}

void Buffers::Delete(Use& use) {
  Unwatch(use);
  spare_.push_front(use);
}

void Buffers::Watch(Use& use, abi::PageRange bytes) {
  use.bytes = bytes;
  if (bytes.empty()) return;
  SetOf(use).insert(use);
  ++watched_in_process;
}

void Buffers::Unwatch(Use& use) {
  use.digest.reset();
  if (use.bytes.empty()) return;
  SetOf(use).erase(Set::s_iterator_to(use));
  use.bytes = {};
  --watched_in_process;
}

// The kernel makes the copy, so no fault, sanitizer or memory checker is concerned with it.
std::optional<uint64_t> Buffers::Digest(abi::PageRange bytes) {
  size_t digest = 0;
  while (!bytes.empty()) {
    const size_t size = std::min(bytes.size(), sizeof words_);
    const std::span words =
        std::span(words_).first((size + sizeof(uint64_t) - 1) / sizeof(uint64_t));
    words.back() = 0;
    if (ReadOwnMemory(bytes.begin, words.data(), size) != 0) return std::nullopt;
    boost::hash_range(digest, words.begin(), words.end());
    bytes.begin += size;
  }
  return digest;
}

}  // namespace verbsd::shim
