#include "datapath/memory/client_memory.h"

#include <algorithm>
#include <array>

#include "datapath/memory/word_reservation.h"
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

// A copy of this much costs more than the system call that it might save.
bool IsWorthStaging(const Pieces& data) { return data.first.size() < (32 << 10); }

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

// To learn an on-demand page's protection takes a system call, so that is left to the access.
ProcessMemory::Range ClientMemory::RangeOf(uint64_t address, size_t size,
                                           const verbs::PageFilter* filter, bool write) {
  if (filter == nullptr) return {address, size};
  if (gate_.process().IsProtection(filter)) return {address, size, true};
  return {address, filter->Permitted(address, size, write)};
}

Bytes ClientMemory::Read(const verbs::Location& from, size_t size) {
  payloads_.PlaceAll();
  return ReadNow(from, size);
}

Bytes ClientMemory::ReadNow(const verbs::Location& from, size_t size, bool to_update) {
  if (is_stalled()) return {};
  const Extent extent = FirstExtent(from, size);
  if (extent.shared != nullptr) {
    counters_.Add(DeviceCounter::kSharedPageBytes, extent.size);
    // One READ may fetch a flag, and the next the data that it guards.
    std::atomic_thread_fence(std::memory_order_acquire);
    return {extent.shared, extent.size};
  }
  const ProcessMemory::Range range =
      RangeOf(from.address, std::min(extent.size, Staging::kSize), from.filter, to_update);
  const std::optional<size_t> got = gate_.Read(range, staging_.incoming.bytes(), to_update);
  if (got == 0) counters_.Add(DeviceCounter::kMemoryFaults);
  return staging_.incoming.bytes().first(got.value_or(0));
}

// A program cannot have posted a message that it has not polled, so none has to be placed first.
Bytes ClientMemory::ReadPosted(const verbs::Location& from, size_t size) {
  auto& [owner, page, loaded, buffer] = staging_.ahead;
  constexpr size_t kPage = Staging::ReadAhead::kPage;
  const size_t offset = from.address % kPage;
  if (size > kPage - offset || from.filter != nullptr || is_stalled() ||
      FirstExtent(from, size).shared != nullptr) {
    return ReadNow(from, size);
  }
  const bool same_page = owner == this && page == from.address - offset;
  const bool load = same_page ? !loaded : read_ahead_paid_;
  read_ahead_paid_ = same_page;
  owner = this;
  page = from.address - offset;
  if (load || !same_page)
    loaded = load && gate_.Read({page, kPage}, buffer.bytes(), false) == kPage;
  return loaded ? buffer.bytes().subspan(offset, size) : ReadNow(from, size);
}

void ClientMemory::Write(const verbs::Location& to, const Pieces& data,
                         verbs::WriteOptions options) {
  const Extent extent = FirstExtent(to, data.size());
  if (extent.size != data.size() || (extent.shared == nullptr && data.size() > Staging::kSize)) {
    return WriteInParts(to, data, options);
  }
  if (options.is_whole_receive && extent.shared == nullptr && to.filter == nullptr) {
    WriteStaged();
    if (failed_tag_ || (!is_stalled() && payloads_.TryAdd(to.address, data.first))) return;
  }
  if (!payloads_.PlaceAll() && !failed_tag_) failed_tag_ = options.tag;
  if (extent.shared != nullptr || !IsWorthStaging(data) ||
      staging_.size() + data.size() > Staging::kSize ||
      staging_.writes.size() == Staging::kMaxWrites) {
    WriteStaged();
  }
  if (failed_tag_) return;
  if (is_stalled()) return Defer(to, data, options);
  payloads_.Amend(to.address, data);
  ForgetReadAhead();
  message_written_ |= options.ends_message;
  if (extent.shared == nullptr) return Stage(to, data, options);
  WriteShared(extent.shared, data, options.ends_message);
}

// The data crosses an edge of the shared pages, or is too long for one access.
void ClientMemory::WriteInParts(const verbs::Location& to, const Pieces& data,
                                verbs::WriteOptions options) {
  size_t done = 0;
  for (size_t index = 0; index <= data.rest.size(); ++index) {
    for (Bytes left = index == 0 ? data.first : data.rest[index - 1]; !left.empty();) {
      const Bytes part =
          left.first(FirstExtent(to + done, std::min(left.size(), Staging::kSize)).size);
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
  const auto end = static_cast<uint32_t>(staging_.size() + data.size());
  const Staging::Write write{to.address, to.filter, end, options.tag, options.ends_message};
  if (!IsWorthStaging(data)) return WriteNow(data.first, {&write, 1});
  CopyPieces(staging_.outgoing.bytes().data() + staging_.size(), data);
  staging_.writes.push_back(write);
}

void ClientMemory::WriteAllStaged() {
  WriteNow(staging_.outgoing.bytes().first(staging_.size()),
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
    ranges.push_back(RangeOf(first.address, size, first.filter, true));
    permitted += ranges.back().size;
    if (ranges.back().size != size) break;
  }

  const std::optional<size_t> written = gate_.Write(
      data.first(permitted), {ranges.data(), ranges.size()}, {fences.data(), fences.size()});
  if (written) return CheckWritten(writes, *written);
  stalled_writes_.assign(writes.begin(), writes.end());
}

void ClientMemory::CheckWritten(std::span<const Staging::Write> writes, size_t written) {
  if (writes.empty() || written == writes.back().end) return;
  counters_.Add(DeviceCounter::kMemoryFaults);
  failed_tag_ = std::ranges::upper_bound(writes, written, {}, &Staging::Write::end)->tag;
}

verbs::FlushResult ClientMemory::Flush() {
  WriteStaged();
  flushed_early_ |= is_stalled();
  return {std::exchange(failed_tag_, std::nullopt)};
}

[[gnu::noinline]] void ClientMemory::Defer(const verbs::Location& to, const Pieces& data,
                                           verbs::WriteOptions options) {
  DeferredWrite& write = deferred_.emplace_back(
      DeferredWrite{to, std::vector<uint8_t>(data.size()), {options.tag, options.ends_message}});
  CopyPieces(write.data.data(), data);
}

// Any of these writes may stall in its turn, which defers the rest again.
void ClientMemory::OnStallEnd(size_t moved) {
  SetStalled(false);
  payloads_.OnStallEnd();
  CheckWritten(std::exchange(stalled_writes_, {}), moved);
  payloads_.PlaceAll();
  for (const auto& [to, data, options] : std::exchange(deferred_, {})) Write(to, {data}, options);
  WriteStaged();
  if (is_stalled()) return;
  const bool put_off = std::exchange(atomic_put_off_, false);
  if (std::exchange(flushed_early_, false) && failed_tag_)
    return on_stall_end_(StallEnd::kLostWrites);
  on_stall_end_(put_off ? StallEnd::kAtomicPutOff : StallEnd::kDone);
}

// An atomic operation needs write permission even if it turns out to store nothing.
std::optional<uint64_t> ClientMemory::LoadWord(const verbs::Location& word) {
  if (RangeOf(word.address, kWord, word.filter, true).size != kWord) {
    counters_.Add(DeviceCounter::kMemoryFaults);
    return std::nullopt;
  }
  uint64_t value = 0;
  MutableBytes unread = AsMutableBytes(value);
  for (verbs::Location at = word; !unread.empty();) {
    const Bytes part = ReadNow(at, unread.size(), /*to_update=*/true);
    if (part.empty()) return std::nullopt;
    std::ranges::copy(part, unread.begin());
    unread = unread.subspan(part.size());
    at.address += part.size();
  }
  return value;
}

std::optional<uint64_t> ClientMemory::Update(const verbs::Location& word,
                                             const verbs::AtomicOperation& operation) {
  const auto try_later = [&] {
    atomic_put_off_ = true;
    gate_.ShutFor(TimerWheel::kTick);
    return std::nullopt;
  };
  payloads_.PlaceAll();
  if (is_stalled()) return std::nullopt;
  WordReservation reservation(word.address);
  if (!reservation) return try_later();
  const std::optional<uint64_t> before = LoadWord(word);
  if (!before) return std::nullopt;
  if (reservation.MayAwaitLateStore(user_, *before)) return try_later();

  // A failed comparison stores nothing, so it cannot undo a store by the application.
  const uint64_t after = operation.Apply(*before);
  if (after != *before) Write(word, {AsBytes(after)}, {.ends_message = true});
  if (Flush().failed()) return std::nullopt;
  if (is_stalled()) reservation.AddLateStore(user_, *before, gate_.stalled_call());
  return before;
}

}  // namespace verbsd::datapath
