#include "datapath/memory/client_memory.h"

#include <algorithm>
#include <mutex>

namespace verbsd::datapath {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

// The longest prefix of an access that lies wholly inside the shared pages, or wholly outside.
struct Extent {
  size_t size;
  uint8_t* shared;
};

Extent FirstExtent(const verbs::Location& at, size_t size) {
  const auto& [start, bytes] = at.pages;
  if (at.address < start) return {std::min<size_t>(size, start - at.address), nullptr};
  const uint64_t offset = at.address - start;
  if (offset >= bytes.size()) return {size, nullptr};
  return {std::min<size_t>(size, bytes.size() - offset), bytes.data() + offset};
}

size_t Permitted(const verbs::PageFilter* filter, uint64_t address, size_t size, bool write) {
  return filter != nullptr ? filter->Permitted(address, size, write) : size;
}

}  // namespace

void CopyFinalWordLast(uint8_t* to, Bytes data) {
  const size_t body = data.size() - std::min(data.size(), kWord);
  std::array<uint8_t, kWord> last;
  std::memcpy(last.data(), data.data() + body, data.size() - body);
  std::memmove(to, data.data(), body);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::atomic_thread_fence(std::memory_order_release);
  std::memcpy(to + body, last.data(), data.size() - body);
}

Bytes ClientMemory::Read(const verbs::Location& from, size_t size) {
  const Extent extent = FirstExtent(from, size);
  if (extent.shared != nullptr) {
    counters_.Add(DeviceCounter::kSharedPageBytes, extent.size);
    return {extent.shared, extent.size};
  }
  counters_.Add(DeviceCounter::kMemoryCalls);
  const size_t wanted =
      Permitted(from.filter, from.address, std::min(extent.size, Staging::kSize), false);
  const ssize_t got =
      pread(descriptor_.get(), staging_.incoming.data(), wanted, static_cast<off_t>(from.address));
  // Once the process has exited or called exec, this reads nothing and reports no error.
  if (got > 0) return {staging_.incoming.data(), static_cast<size_t>(got)};
  counters_.Add(DeviceCounter::kMemoryFaults);
  return {};
}

Bytes ClientMemory::ReadPosted(const verbs::Location& from, size_t size) {
  auto& [owner, page, loaded, bytes] = staging_.ahead;
  const size_t offset = from.address % bytes.size();
  if (size > bytes.size() - offset || from.filter != nullptr ||
      FirstExtent(from, size).shared != nullptr) {
    return Read(from, size);
  }
  if (owner != this || page != from.address - offset) {
    owner = this;
    page = from.address - offset;
    loaded = false;
  } else if (!loaded) {
    counters_.Add(DeviceCounter::kMemoryCalls);
    loaded = pread(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(page)) ==
             std::ssize(bytes);
  }
  return loaded ? Bytes(bytes).subspan(offset, size) : Read(from, size);
}

void ClientMemory::Write(const verbs::Location& to, Bytes data, uint32_t tag, bool ends_message) {
  ForgetReadAhead();
  message_written_ |= ends_message;
  for (verbs::Location at = to; !data.empty();) {
    const Extent extent = FirstExtent(at, data.size());
    const bool ends = ends_message && extent.size == data.size();
    if (extent.shared == nullptr) {
      Stage(at, data.first(extent.size), tag, ends);
    } else {
      WriteStaged();
      if (failed_tag_) return;
      counters_.Add(DeviceCounter::kSharedPageBytes, extent.size);
      if (ends) {
        CopyFinalWordLast(extent.shared, data);
      } else {
        std::memcpy(extent.shared, data.data(), extent.size);
      }
    }
    at.address += extent.size;
    data = data.subspan(extent.size);
  }
}

void ClientMemory::Stage(const verbs::Location& to, Bytes data, uint32_t tag, bool ends_message) {
  if (to.address != staging_.address + staging_.size() || to.filter != staging_.filter ||
      staging_.size() + data.size() > Staging::kSize ||
      staging_.writes.size() == Staging::kMaxWrites) {
    WriteStaged();
    staging_.address = to.address;
    staging_.filter = to.filter;
  }
  if (failed_tag_) return;
  std::memcpy(staging_.outgoing.data() + staging_.size(), data.data(), data.size());
  staging_.writes.push_back(
      {staging_.size() + static_cast<uint32_t>(data.size()), tag, ends_message});
}

// The kernel copies iovecs in order, so a message's final word gets its own, and lands last.
void ClientMemory::WriteStaged() {
  if (staging_.writes.empty()) return;
  boost::container::static_vector<iovec, 2 * Staging::kMaxWrites> parts;
  const size_t permitted = Permitted(staging_.filter, staging_.address, staging_.size(), true);
  size_t cut = 0;
  const auto cut_at = [&](size_t end) {
    end = std::min(end, permitted);
    if (end > cut) parts.push_back({staging_.outgoing.data() + cut, end - cut});
    cut = std::max(cut, end);
  };
  for (const Staging::Write& write : staging_.writes) {
    if (!write.ends_message) continue;
    cut_at(write.end - std::min<size_t>(write.end, kWord));
    cut_at(write.end);
  }
  cut_at(staging_.size());

  counters_.Add(DeviceCounter::kMemoryCalls);
  const auto at = static_cast<off_t>(staging_.address);
  const ssize_t placed =
      parts.size() == 1
          ? pwrite(descriptor_.get(), staging_.outgoing.data(), permitted, at)
          : pwritev(descriptor_.get(), parts.data(), static_cast<int>(parts.size()), at);
  if (placed != staging_.size()) {
    counters_.Add(DeviceCounter::kMemoryFaults);
    failed_tag_ = std::ranges::find_if(staging_.writes, [&](const Staging::Write& write) {
                    return write.end > placed;
                  })->tag;
  }
  staging_.writes.clear();
}

verbs::FlushResult ClientMemory::Flush() {
  WriteStaged();
  return {std::exchange(failed_tag_, std::nullopt)};
}

std::optional<uint64_t> ClientMemory::Update(const verbs::Location& word,
                                             const verbs::AtomicOperation& operation) {
  // An atomic operation needs write permission even if it turns out to store nothing.
  if (Permitted(word.filter, word.address, kWord, true) != kWord) {
    counters_.Add(DeviceCounter::kMemoryFaults);
    return std::nullopt;
  }
  // IBV_ATOMIC_HCA needs a lock: two workers can reach a word, by two contexts or shared memory.
  static std::mutex atomics_mutex;
  const std::lock_guard lock(atomics_mutex);

  uint64_t before = 0;
  MutableBytes unread = AsMutableBytes(before);
  for (verbs::Location at = word; !unread.empty();) {
    const Bytes part = Read(at, unread.size());
    if (part.empty()) return std::nullopt;
    std::ranges::copy(part, unread.begin());
    unread = unread.subspan(part.size());
    at.address += part.size();
  }
  // A failed comparison stores nothing, so it cannot undo a store by the application.
  const uint64_t after = operation.Apply(before);
  if (after != before) Write(word, AsBytes(after), 0, true);
  if (Flush().failed()) return std::nullopt;
  return before;
}

}  // namespace verbsd::datapath
