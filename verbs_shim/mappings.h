#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cstdio>

#include "verbs_shim/abi/messages.h"

// What is mapped where in this process.
namespace verbsd::shim {

inline constexpr const char* kSharedPagesName = "verbsd-pages";

struct Mapping {
  abi::PageRange range;
  uint64_t offset = 0;
  ino_t inode = 0;
  int protection = 0;
  bool shared = false;
  // Ordinary data, as from malloc: anonymous memory, or pages that we moved and gave back.
  bool plain = false;
  // These two are known only if the reader was asked for flags.
  bool dont_fork = false;
  bool special = false;  // Locked, wiped on fork, a stack or under userfaultfd.
};

// Goes through the mappings that overlap a range, in order, each cut to that range.
class MappingReader {
 public:
  // Flags cost the kernel a walk of the page tables.
  MappingReader(abi::PageRange range, bool with_flags);
  MappingReader(const MappingReader&) = delete;
  MappingReader& operator=(const MappingReader&) = delete;
  ~MappingReader();

  bool Next(Mapping& out);

 private:
  bool ReadEntry(Mapping& out);

  abi::PageRange range_;
  bool with_flags_;
  FILE* file_;
  char* line_ = nullptr;
  size_t capacity_ = 0;
};

// Whether the process may read all of a range, and write it too if `write`. Faults it in, as
// pinning would, so that a worker does not have to.
bool IsAccessible(uint64_t start, uint64_t length, bool write);

}  // namespace verbsd::shim
