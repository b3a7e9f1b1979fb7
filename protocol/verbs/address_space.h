#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/wire/bytes.h"

namespace verbsd::verbs {

// The part of a region that the daemon has mapped too, and where the application has it.
struct SharedPages {
  uint64_t address = 0;
  MutableBytes bytes;
};

// Says which of a region's addresses may be reached now, other than through its shared pages.
class PageFilter {
 public:
  virtual ~PageFilter() = default;

  // How many of the `size` bytes at `address`, counting from the first.
  virtual size_t Permitted(uint64_t address, size_t size, bool write) const = 0;
};

// A place in application memory that a key has allowed. Good for the current burst only.
struct Location {
  uint64_t address = 0;
  SharedPages pages;
  const PageFilter* filter = nullptr;  // Null if every page may be reached.

  Location operator+(uint64_t offset) const { return {address + offset, pages, filter}; }
};

struct AtomicOperation {
  std::optional<uint64_t> compare;  // Without it, `operand` is added.
  uint64_t operand = 0;
  // The masks of RFC 7306 5.1. No carry leaves a bit that is set in `field_ends`.
  uint64_t field_ends = 0;
  uint64_t compare_mask = UINT64_MAX;
  uint64_t swap_mask = UINT64_MAX;

  uint64_t Apply(uint64_t value) const {
    if (!compare) {
      return ((value & ~field_ends) + (operand & ~field_ends)) ^ ((value ^ operand) & field_ends);
    }
    if (((value ^ *compare) & compare_mask) != 0) return value;
    return (value & ~swap_mask) | (operand & swap_mask);
  }
};

struct [[nodiscard]] FlushResult {
  std::optional<uint32_t> failed_tag;  // Of the first write that was not placed. No later one was.

  bool failed() const { return failed_tag.has_value(); }
};

// One application's memory. An access can cost a system call, so writes are held back and joined.
// Whoever writes must Flush before acknowledging, completing or reading anything, and before
// another QP runs.
class AddressSpace {
 public:
  virtual ~AddressSpace() = default;

  // Some of the `size` bytes at `from`, at least the first, valid until the next call. Empty on a
  // fault.
  virtual Bytes Read(const Location& from, size_t size) = 0;

  // The same, for the data of a posted request. That may not change, so it can be read early.
  virtual Bytes ReadPosted(const Location& from, size_t size) { return Read(from, size); }

  // With `ends_message`, the final word lands after all the rest: programs spin on it.
  virtual void Write(const Location& to, Bytes data, uint32_t tag, bool ends_message) = 0;

  virtual FlushResult Flush() = 0;

  // Returns the value from before, or nothing on a fault.
  virtual std::optional<uint64_t> Update(const Location& word,
                                         const AtomicOperation& operation) = 0;
};

}  // namespace verbsd::verbs
