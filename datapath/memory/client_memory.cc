#include "datapath/memory/client_memory.h"

#include <algorithm>
#include <mutex>

#include "protocol/assert.h"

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

// The first piece may overlap its destination, when a program writes to its own shared pages.
void CopyPieces(uint8_t* to, const Pieces& data) {
  std::memmove(to, data.first.data(), data.first.size());
  for (const Bytes piece : data.rest) std::memcpy(to += piece.size(), piece.data(), piece.size());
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
  payloads_.PlaceAll();
  return ReadNow(from, size);
}

Bytes ClientMemory::ReadNow(const verbs::Location& from, size_t size) {
  const Extent extent = FirstExtent(from, size);
  if (extent.shared != nullptr) {
    counters_.Add(DeviceCounter::kSharedPageBytes, extent.size);
    return {extent.shared, extent.size};
  }
  const size_t wanted =
      Permitted(from.filter, from.address, std::min(extent.size, Staging::kSize), false);
  const size_t got = process_.Read(from.address, MutableBytes(staging_.incoming).first(wanted));
  if (got == 0) counters_.Add(DeviceCounter::kMemoryFaults);
  return Bytes(staging_.incoming).first(got);
}

// A program cannot have posted a message that it has not polled, so none has to be placed first.
Bytes ClientMemory::ReadPosted(const verbs::Location& from, size_t size) {
  auto& [owner, page, loaded, bytes] = staging_.ahead;
  const size_t offset = from.address % bytes.size();
  if (size > bytes.size() - offset || from.filter != nullptr ||
      FirstExtent(from, size).shared != nullptr) {
    return ReadNow(from, size);
  }
  const bool same_page = owner == this && page == from.address - offset;
  const bool load = same_page ? !loaded : read_ahead_paid_;
  read_ahead_paid_ = same_page;
  owner = this;
  page = from.address - offset;
  if (load || !same_page) loaded = load && process_.Read(page, bytes) == bytes.size();
  return loaded ? Bytes(bytes).subspan(offset, size) : ReadNow(from, size);
}

void ClientMemory::Write(const verbs::Location& to, const Pieces& data,
                         verbs::WriteOptions options) {
  const Extent extent = FirstExtent(to, data.size());
  if (extent.size != data.size()) return WriteInParts(to, data, options);
  if (options.is_whole_receive && extent.shared == nullptr && to.filter == nullptr) {
    WriteStaged();
    if (failed_tag_ || payloads_.TryAdd(to.address, data.first)) return;
  }
  if (!payloads_.PlaceAll() && !failed_tag_) failed_tag_ = options.tag;
  payloads_.Amend(to.address, data);
  ForgetReadAhead();
  message_written_ |= options.ends_message;
  if (extent.shared == nullptr) return Stage(to, data, options);
  WriteStaged();
  if (!failed_tag_) WriteShared(extent.shared, data, options.ends_message);
}

// The data crosses an edge of the shared pages.
void ClientMemory::WriteInParts(const verbs::Location& to, const Pieces& data,
                                verbs::WriteOptions options) {
  size_t done = 0;
  for (size_t index = 0; index <= data.rest.size(); ++index) {
    for (Bytes left = index == 0 ? data.first : data.rest[index - 1]; !left.empty();) {
      const Bytes part = left.first(FirstExtent(to + done, left.size()).size);
      const bool ends = options.ends_message && done + part.size() == data.size();
      Write(to + done, {part}, {options.tag, ends});
      done += part.size();
      left = left.subspan(part.size());
    }
  }
}

void ClientMemory::WriteShared(uint8_t* to, const Pieces& data, bool ends_message) {
  counters_.Add(DeviceCounter::kSharedPageBytes, data.size());
  VERBSD_ASSERT(!ends_message || data.rest.empty());
  if (ends_message) return CopyFinalWordLast(to, data.first);
  CopyPieces(to, data);
}

void ClientMemory::Stage(const verbs::Location& to, const Pieces& data,
                         verbs::WriteOptions options) {
  // A copy of this much costs more than the system call that it might save.
  constexpr size_t kTooLongToStage = 32 << 10;
  const auto size = static_cast<uint32_t>(data.size());
  if (size > Staging::kSize && !data.rest.empty()) return WriteInParts(to, data, options);
  const bool stages = data.first.size() < kTooLongToStage;
  if (!stages || staging_.size() + size > Staging::kSize ||
      staging_.writes.size() == Staging::kMaxWrites) {
    WriteStaged();
  }
  if (failed_tag_) return;
  const Staging::Write write{to.address, to.filter, staging_.size() + size, options.tag,
                             options.ends_message};
  if (!stages) return WriteNow(data.first, {&write, 1});
  CopyPieces(staging_.outgoing.data() + staging_.size(), data);
  staging_.writes.push_back(write);
}

void ClientMemory::WriteStaged() {
  if (staging_.writes.empty()) return;
  WriteNow(Bytes(staging_.outgoing).first(staging_.size()),
           {staging_.writes.data(), staging_.writes.size()});
  staging_.writes.clear();
}

// Adjacent writes are joined into one range. A message's final word is fenced, so it lands last.
void ClientMemory::WriteNow(Bytes data, std::span<const Staging::Write> writes) {
  boost::container::static_vector<ProcessMemory::Range, Staging::kMaxWrites> ranges;
  boost::container::static_vector<size_t, 2 * Staging::kMaxWrites> fences;
  size_t permitted = 0;
  for (auto write = writes.begin(); write != writes.end();) {
    const Staging::Write& first = *write;
    size_t size = 0;
    for (; write != writes.end() && write->address == first.address + size &&
           write->filter == first.filter;
         ++write) {
      size = write->end - permitted;
      if (!write->ends_message) continue;
      const size_t final_word = write->end - std::min(size, kWord);
      fences.push_back(fences.empty() ? final_word : std::max(final_word, fences.back()));
      fences.push_back(write->end);
    }
    ranges.push_back({first.address, Permitted(first.filter, first.address, size, true)});
    permitted += ranges.back().size;
    if (ranges.back().size != size) break;
  }

  const size_t placed = process_.Write(data.first(permitted), {ranges.data(), ranges.size()},
                                       {fences.data(), fences.size()});
  if (placed == data.size()) return;
  counters_.Add(DeviceCounter::kMemoryFaults);
  failed_tag_ = std::ranges::upper_bound(writes, placed, {}, &Staging::Write::end)->tag;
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
  if (after != before) Write(word, {AsBytes(after)}, {.ends_message = true});
  if (Flush().failed()) return std::nullopt;
  return before;
}

}  // namespace verbsd::datapath
