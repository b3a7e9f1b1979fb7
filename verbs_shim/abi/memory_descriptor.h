#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>

namespace verbsd::abi {

// Some kernels and sandboxes let /proc/self/mem be opened, and refuse to write it. Returns an
// errno.
inline int TestWritingMemory(int memory) {
  const char written = 1;
  char target = 0;
  const auto address = static_cast<off_t>(reinterpret_cast<uintptr_t>(&target));
  return pwrite(memory, &written, sizeof written, address) < 0 ? errno : 0;
}

}  // namespace verbsd::abi
