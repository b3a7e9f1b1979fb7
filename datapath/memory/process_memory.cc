#include "datapath/memory/process_memory.h"

#include <sys/syscall.h>

#include <algorithm>
#include <array>

namespace verbsd::datapath {
namespace {

// The descriptor is as quick for one range of up to this size.
constexpr size_t kShortAccess = 4096;

// Each write may have two fences, and a call by pid has the guard as well.
using Vectors = boost::container::static_vector<iovec, 3 * ProcessMemory::kMaxRanges + 2>;

#ifdef __x86_64__
constexpr bool kStoresAreOrdered = true;
#else
constexpr bool kStoresAreOrdered = false;
#endif

iovec Remote(uint64_t address, size_t size) { return {reinterpret_cast<void*>(address), size}; }

// The C library's pread and pwrite are cancellation points, which costs two locked instructions.
ssize_t Transfer(long call, const UniqueFd& memory, Bytes data, uint64_t address) {
  return syscall(call, memory.get(), data.data(), data.size(), address);
}

// Appends the bytes of `data` from `begin` to `end`. The kernel copies iovecs in order.
void AppendParts(Vectors& out, Bytes data, size_t begin, size_t end,
                 std::span<const size_t> fences) {
  for (auto fence = std::ranges::upper_bound(fences, begin); begin < end;) {
    const size_t stop = fence == fences.end() ? end : std::min(*fence++, end);
    if (stop > begin) out.push_back({const_cast<uint8_t*>(&data[begin]), stop - begin});
    begin = stop;
  }
}

// Splits the ranges at the fences. Between remote iovecs the kernel unpins pages, which is a
// barrier.
[[maybe_unused]] void AppendFencedRanges(Vectors& out, Bytes data,
                                         std::span<const ProcessMemory::Range> ranges,
                                         std::span<const size_t> fences) {
  size_t begin = 0;
  for (const ProcessMemory::Range& range : ranges) {
    Vectors parts;
    AppendParts(parts, data, begin, begin + range.size, fences);
    uint64_t address = range.address;
    for (const iovec& part : parts) {
      out.push_back(Remote(address, part.iov_len));
      address += part.iov_len;
    }
    begin += range.size;
  }
}

}  // namespace

[[gnu::flatten]] void ProcessMemory::Access::Run() {
  size_t permitted = 0;
  size_t count = 0;
  for (bool whole = true; whole && count < ranges.size(); ++count) {
    auto& [address, size, on_demand] = ranges[count];
    const size_t wanted = size;
    if (on_demand) size = process->protection_->Permitted(address, size, kind != Kind::kRead);
    permitted += size;
    whole = size == wanted;
  }
  moved = kind == Kind::kWrite ? process->Write(data.first(permitted), {ranges.data(), count},
                                                {fences.data(), fences.size()})
                               : process->Read(ranges.front().address, data.first(permitted));
}

void ProcessMemory::UsePid(pid_t pid, uint64_t guard) {
  const std::array<uint32_t, 2> mark{Random(), Random()};
  std::array<uint32_t, 2> seen{};
  const iovec local{seen.data(), sizeof seen}, remote = Remote(guard, sizeof seen);
  if (pwrite(descriptor_.get(), mark.data(), sizeof mark, static_cast<off_t>(guard)) > 0 &&
      process_vm_readv(pid, &local, 1, &remote, 1, 0) > 0 && seen == mark) {
    pid_ = pid;
    guard_ = guard;
  }
}

// If even the guard is out of reach, the process has gone, called exec or changed its credentials.
size_t ProcessMemory::WithoutGuard(ssize_t moved) {
  ++calls_;
  if (moved > 0) return static_cast<size_t>(moved) - 1;
  pid_ = 0;
  return 0;
}

size_t ProcessMemory::Read(uint64_t address, MutableBytes out) {
  if (pid_ != 0 && out.size() > kShortAccess) {
    uint8_t ignored = 0;
    const std::array<iovec, 2> local{{{&ignored, 1}, {out.data(), out.size()}}};
    const std::array remote{Remote(guard_, 1), Remote(address, out.size())};
    const size_t read = WithoutGuard(process_vm_readv(pid_, local.data(), 2, remote.data(), 2, 0));
    if (read != 0) return read;
  }
  ++calls_;
  // Once the process has exited or called exec, this reads nothing and reports no error.
  return std::max<ssize_t>(Transfer(SYS_pread64, descriptor_, out, address), 0);
}

size_t ProcessMemory::WriteByPid(Bytes data, std::span<const Range> ranges,
                                 std::span<const size_t> fences) {
  uint8_t any = 0;
  Vectors local{{&any, 1}}, remote{Remote(guard_, 1)};
  AppendParts(local, data, 0, data.size(), fences);
  if constexpr (kStoresAreOrdered) {
    for (const Range& range : ranges) remote.push_back(Remote(range.address, range.size));
  } else {
    AppendFencedRanges(remote, data, ranges, fences);
  }
  return WithoutGuard(
      process_vm_writev(pid_, local.data(), local.size(), remote.data(), remote.size(), 0));
}

size_t ProcessMemory::Write(Bytes data, std::span<const Range> ranges,
                            std::span<const size_t> fences) {
  const bool by_pid = pid_ != 0 && (data.size() > kShortAccess || ranges.size() > 1);
  size_t done = by_pid ? WriteByPid(data, ranges, fences) : 0;
  size_t end = 0;
  for (const Range& range : ranges) {
    end += range.size;
    if (end <= done) continue;
    Vectors parts;
    AppendParts(parts, data, done, end, fences);
    ++calls_;
    const auto at = static_cast<off_t>(range.address + range.size - (end - done));
    const ssize_t placed =
        parts.size() == 1
            ? Transfer(SYS_pwrite64, descriptor_, data.subspan(done, end - done), at)
            : pwritev(descriptor_.get(), parts.data(), static_cast<int>(parts.size()), at);
    done += std::max<ssize_t>(placed, 0);
    if (done != end) break;
  }
  return done;
}

}  // namespace verbsd::datapath
