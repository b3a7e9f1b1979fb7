#include "verbs_shim/mappings.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace verbsd::shim {

MappingReader::MappingReader(abi::PageRange range, bool with_flags)
    : range_(range),
      with_flags_(with_flags),
      file_(std::fopen(with_flags ? "/proc/self/smaps" : "/proc/self/maps", "re")) {}

MappingReader::~MappingReader() {
  std::free(line_);
  if (file_ != nullptr) (void)std::fclose(file_);
}

bool MappingReader::Next(Mapping& out) {
  while (file_ != nullptr && ReadEntry(out) && out.range.begin < range_.end) {
    if (out.range.end <= range_.begin) continue;
    const uint64_t begin = std::max(out.range.begin, range_.begin);
    out.offset += begin - out.range.begin;
    out.range = {begin, std::min(out.range.end, range_.end)};
    return true;
  }
  return false;
}

bool MappingReader::ReadEntry(Mapping& out) {
  out = {};
  std::array<char, 5> mode{};
  int name_at = 0;
  if (getline(&line_, &capacity_, file_) < 0 ||
      std::sscanf(line_, "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %*s %lu %n", &out.range.begin,
                  &out.range.end, mode.data(), &out.offset, &out.inode, &name_at) != 5) {
    return false;
  }
  out.protection = (mode[0] == 'r' ? PROT_READ : 0) | (mode[1] == 'w' ? PROT_WRITE : 0) |
                   (mode[2] == 'x' ? PROT_EXEC : 0);
  out.shared = mode[3] == 's';
  const std::string_view name = line_ + name_at;
  out.plain =
      name.empty() || name.starts_with("[heap]") || name.starts_with("[anon:") ||
      (name.starts_with("/memfd:") && std::strstr(name.data(), kSharedPagesName) != nullptr);

  while (with_flags_ && getline(&line_, &capacity_, file_) >= 0) {
    if (!std::string_view(line_).starts_with("VmFlags:")) continue;
    const auto has = [&](const char* flag) { return std::strstr(line_, flag) != nullptr; };
    out.dont_fork = has(" dc");
    out.special = has(" lo") || has(" wf") || has(" gd") || has(" um") || has(" uw");
    break;
  }
  return true;
}

bool IsAccessible(uint64_t start, uint64_t length, bool write) {
  const auto page = static_cast<uint64_t>(getpagesize());
  const abi::PageRange range{start / page * page, start + length};
  const int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (syscall(SYS_madvise, range.begin, range.size(), advice) == 0) return true;
  // Linux has known this advice since 5.14. If it does, it takes it for an empty range.
  if (syscall(SYS_madvise, range.begin, 0, advice) == 0) return false;

  const int needed = PROT_READ | (write ? PROT_WRITE : 0);
  uint64_t covered = range.begin;
  MappingReader reader(range, false);
  for (Mapping mapping; reader.Next(mapping); covered = mapping.range.end) {
    if (mapping.range.begin != covered || (mapping.protection & needed) != needed) return false;
  }
  return covered == range.end;
}

}  // namespace verbsd::shim
