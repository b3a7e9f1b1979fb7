#pragma once

#include <cstdint>

#include "verbs_shim/core/files.h"
#include "verbs_shim/core/process.h"
#include "verbs_shim/core/support.h"

namespace verbsd::shim {

// The application's mappings of a context's arena, which a forked child does not inherit. Linux
// gives a process only 65,530 mappings, so the queues share a few that grow as the arena fills.
class ArenaView {
 public:
  explicit ArenaView(PrivateFd& arena) : arena_(arena) {}
  ArenaView(ArenaView&&) = delete;
  ~ArenaView();

  // Returns the address of a part of the arena, which lasts as long as the view, or null and errno.
  void* Map(uint64_t offset, size_t size);

 private:
  struct Window : NoThrowNew {
    Window* older;
    uint64_t offset;
    size_t size;
    uint8_t* data;
  };

  PrivateFd& arena_;
  Mutex mutex_;
  Window* newest_ = nullptr;
  unsigned fork_generation_ = fork_generation;
};

}  // namespace verbsd::shim
