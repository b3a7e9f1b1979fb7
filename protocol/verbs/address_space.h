#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/bytes.h"

namespace verbsd::verbs {

// The part of an MR that the daemon has also mapped. `address` is the application's address.
struct SharedPages {
  uint64_t address = 0;
  MutableBytes bytes;
};

// Decides which of an MR's addresses may be accessed now, other than through its shared pages.
class PageFilter {
 public:
  virtual ~PageFilter() = default;

  // Returns how many leading bytes of the range may be accessed.
  virtual size_t Permitted(uint64_t address, size_t size, bool write) const = 0;
};

// An address in application memory that has passed a key check. It is valid for one burst,
// and through a stall, since no MR changes during one.
struct Location {
  uint64_t address = 0;
  SharedPages pages;
  const PageFilter* filter = nullptr;  // Null if every page may be accessed.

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

struct WriteOptions {
  uint32_t tag = 0;           // Flush reports this if the write fails.
  bool ends_message = false;  // The final word is written last, because programs poll it.
  // The write is for a message that has come in one packet, and whose receive completes next. The
  // data need not be in memory until the application has polled that completion.
  bool is_whole_receive = false;
};

struct [[nodiscard]] FlushResult {
  std::optional<uint32_t> failed_tag;  // The first write that failed. Later ones were dropped.

  bool failed() const { return failed_tag.has_value(); }
};

// One application's memory. Writes are coalesced, as an access can cost a system call. A writer
// must Flush before it acknowledges, completes or reads anything, and before another QP runs.
//
// Any access may stall, as for a page that must be read in. Writes then wait in a queue, and count
// as made. A read or an atomic does nothing, which is no fault: the QP must try it again when its
// owner next runs it. The owner holds back its completions and its next turn until the stall ends.
class AddressSpace {
 public:
  virtual ~AddressSpace() = default;

  bool is_stalled() const { return stalled_; }

  // Returns a prefix of the range, valid until the next call. It is empty on a fault or a stall.
  virtual Bytes Read(const Location& from, size_t size) = 0;

  // As Read, for the data of a posted WR, which must not change and so can be read ahead.
  virtual Bytes ReadPosted(const Location& from, size_t size) { return Read(from, size); }

  virtual void Write(const Location& to, const Pieces& data, WriteOptions options) = 0;

  virtual FlushResult Flush() = 0;

  // Executes an atomic. Returns the original value, or nothing on a fault or a stall.
  virtual std::optional<uint64_t> Update(const Location& word,
                                         const AtomicOperation& operation) = 0;

 protected:
  void SetStalled(bool stalled) { stalled_ = stalled; }

 private:
  bool stalled_ = false;
};

}  // namespace verbsd::verbs
