#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cinttypes>
#include <cstring>
#include <string_view>

#include "verbs_shim/abi/messages.h"
#include "verbs_shim/abi/scan.h"

// A parser for /proc/PID/maps and smaps, as proc(5) describes them.
namespace verbsd::abi {

// A virtual memory area: one entry of the file.
struct Vma {
  PageRange range;
  uint64_t offset = 0;
  uint64_t inode = 0;
  int protection = 0;
  bool shared = false;
  std::array<char, 32> name{};  // Truncated if it is longer.
  // Only smaps gives the next two.
  bool dont_fork = false;
  bool special = false;  // Locked, wiped on fork, a stack or under userfaultfd.

  bool is_named(std::string_view prefix) const {
    return std::strncmp(name.data(), prefix.data(), prefix.size()) == 0;
  }
};

// Iterates in address order over the VMAs that overlap a range, each clipped to that range. It does
// not allocate, since the shim's caller may be an allocator.
class VmaReader {
 public:
  VmaReader(int file, PageRange range, bool is_smaps = false)
      : file_(file), range_(range), is_smaps_(is_smaps) {}

  bool Next(Vma& out) {
    while (ReadEntry(out) && out.range.begin < range_.end) {
      const PageRange within = out.range.Intersection(range_);
      if (within.empty()) continue;
      out.offset += within.begin - out.range.begin;
      out.range = within;
      return true;
    }
    return false;
  }

  // Returns how many bytes from the start of the range are mapped with at least this protection.
  uint64_t SizeAllowing(int protection) {
    uint64_t end = range_.begin;
    for (Vma vma; Next(vma); end = vma.range.end) {
      if (vma.range.begin != end || (vma.protection & protection) != protection) break;
    }
    return end - range_.begin;
  }

 private:
  bool ReadEntry(Vma& out) {
    out = {};
    std::array<char, 5> mode{};
    if (!ReadLine() ||
        Scan(line_.data(), "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %*s %" SCNu64 " %31[^\n]",
             &out.range.begin, &out.range.end, mode.data(), &out.offset, &out.inode,
             out.name.data()) < 5) {
      return false;
    }
    out.protection = (mode[0] == 'r' ? PROT_READ : 0) | (mode[1] == 'w' ? PROT_WRITE : 0) |
                     (mode[2] == 'x' ? PROT_EXEC : 0);
    out.shared = mode[3] == 's';

    while (is_smaps_ && ReadLine()) {
      if (std::strstr(line_.data(), "VmFlags:") != line_.data()) continue;
      const auto has = [&](const char* flag) { return std::strstr(line_.data(), flag) != nullptr; };
      out.dont_fork = has(" dc");
      out.special = has(" lo") || has(" wf") || has(" gd") || has(" um") || has(" uw");
      break;
    }
    return true;
  }

  // Truncates a line that is too long.
  bool ReadLine() {
    for (size_t size = 0;;) {
      if (unread_.empty()) {
        const ssize_t count = pread(file_, buffer_.data(), buffer_.size(), position_);
        if (count <= 0) return false;
        position_ += count;
        unread_ = {buffer_.data(), static_cast<size_t>(count)};
      }
      const char next = unread_.front();
      unread_.remove_prefix(1);
      if (next == '\n') {
        line_[size] = '\0';
        return true;
      }
      if (size + 1 < line_.size()) line_[size++] = next;
    }
  }

  int file_;
  PageRange range_;
  bool is_smaps_;
  off_t position_ = 0;
  std::array<char, 2048> buffer_;
  std::string_view unread_;
  std::array<char, 256> line_;
};

}  // namespace verbsd::abi
