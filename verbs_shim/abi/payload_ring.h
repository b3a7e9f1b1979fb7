#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "verbs_shim/abi/rings.h"

namespace verbsd::abi {

// Short received messages, on their way to their buffers. The worker would need a system call for
// each. The shim places all that are waiting with one, before it returns a completion, much as mlx5
// scatters a short message to its CQE.
//
// The worker places them itself before any other access to the program's memory, and if the program
// leaves them for long. It cannot wait for the shim, so both may place a message, which is harmless
// until the program has the completion. The shim therefore does wait for the worker: each stores
// its own word first, and then reads the other's.
//
// A late copy by the shim must not undo a later write to the same buffer. The worker therefore
// makes that write to the payload too, and adds to `amendments`, which has the shim copy again.
struct PayloadRing {
  static constexpr uint32_t kEntries = 1024;
  static constexpr uint32_t kBytes = 96 << 10;
  static constexpr uint32_t kMaxPayload = 1024;
  static constexpr uint64_t kNoCompletion = 0;

  struct Entry {
    uint64_t address;
    uint64_t completion;  // Where in the arena the message's CompletionEntry is.
    uint32_t offset;      // Where in `bytes` the payload is.
    uint32_t size;
  };

  // The indices are free-running.
  alignas(kCacheLine) std::atomic<uint32_t> producer;
  std::atomic<uint32_t> placed_by_worker;
  std::atomic<uint32_t> worker_is_placing;
  std::atomic<uint32_t> amendments;
  alignas(kCacheLine) std::atomic<uint32_t> consumer;
  alignas(kCacheLine) std::array<Entry, kEntries> entries;
  std::array<uint8_t, kBytes> bytes;
};

// The start of a context's arena.
struct ContextArea {
  Doorbells doorbells;
  // It has a bit for each FastCall that an injected fault may fail.
  alignas(kCacheLine) std::atomic<uint32_t> faulty_calls;
  PayloadRing payloads;
};

}  // namespace verbsd::abi
