#include "datapath/memory/payload_queue.h"

#include <algorithm>

namespace verbsd::datapath {
namespace {

using Ring = abi::PayloadRing;

constexpr uint32_t kPage = 4096;
constexpr uint32_t kNoRoom = UINT32_MAX;

// A program that leaves a message for this long may be polling its buffer and not its CQ. It then
// gets its messages placed at once, for a while.
constexpr Duration kPatience = std::chrono::milliseconds(4);
constexpr Duration kSuspension = std::chrono::milliseconds(200);

}  // namespace

void PayloadQueue::ReadConsumer() {
  const uint32_t consumer = ring_.consumer.load();
  if (consumer - consumed_ > published_ - consumed_) return;
  if (consumer - consumed_ > placed_ - consumed_) placed_ = consumer;
  consumed_ = consumer;
  if (consumed_ != placed_) return;
  failed_ = false;
  contested_ = {};
  ring_.placed_by_worker.store(placed_, std::memory_order_release);  // A stale index would wrap.
}

// An empty ring starts again at the front, so that a quiet program touches few of its pages.
uint32_t PayloadQueue::FindRoom(uint32_t size) {
  if (consumed_ == added_) return 0;
  if (added_ - consumed_ == Ring::kEntries) return kNoRoom;
  const uint32_t oldest = std::min(At(consumed_).offset, Ring::kBytes);
  const bool has_wrapped = next_offset_ <= oldest;
  if (next_offset_ + size <= (has_wrapped ? oldest : Ring::kBytes)) return next_offset_;
  return !has_wrapped && size <= oldest ? 0 : kNoRoom;
}

bool PayloadQueue::TryAdd(uint64_t address, Bytes payload) {
  if (payload.empty() || payload.size() > Ring::kMaxPayload || loop_.now() < suspended_until_) {
    return false;
  }
  const auto size = static_cast<uint32_t>(payload.size());
  // The consumer index is in the shim's cache, so it is read only once for each page or so.
  uint32_t offset = FindRoom(size);
  if (offset == kNoRoom || (offset + size) / kPage != offset / kPage || added_ % 64 == 0) {
    ReadConsumer();
    offset = FindRoom(size);
    if (offset == kNoRoom) return false;
  }
  std::ranges::copy(payload, &ring_.bytes[offset]);
  At(added_++) = {.address = address, .offset = offset, .size = size};
  next_offset_ = offset + size;
  if (!is_linked()) {
    added_at_last_expiry_ = added_;
    loop_.timers().ArmBy(*this, loop_.now() + kPatience);
  }
  return true;
}

void PayloadQueue::PublishAdded(uint64_t completion) {
  for (; published_ != added_; ++published_) At(published_).completion = completion;
  ring_.producer.store(published_, std::memory_order_release);
}

MutableBytes PayloadQueue::PayloadOf(const Entry& entry) {
  const uint32_t offset = std::min(entry.offset, Ring::kBytes);
  return MutableBytes(ring_.bytes)
      .subspan(offset, std::min({entry.size, Ring::kMaxPayload, Ring::kBytes - offset}));
}

// The shim reports the failure of an entry that has a completion, so that entry is left for it.
bool PayloadQueue::PlaceWaiting() {
  const uint32_t unpublished = added_ - published_;
  Publish(Ring::kNoCompletion);
  ReadConsumer();
  if (placed_ == added_) return true;
  ring_.worker_is_placing.store(1);
  ReadConsumer();
  bool unreported = false;
  for (; placed_ != added_; ++placed_) {
    const Entry entry = At(placed_);
    const Bytes payload = PayloadOf(entry);
    const ProcessMemory::Range range{entry.address, payload.size()};
    const std::optional<size_t> written = gate_.Write(payload, {&range, 1}, {});
    if (!written) return !unreported;  // The worker is still placing, and will start from here.
    const bool failed = *written != payload.size();
    failed_ |= failed;
    unreported |= failed && added_ - placed_ <= unpublished;
    if (!failed_) ring_.placed_by_worker.store(placed_ + 1);
    contested_ = {std::min(contested_.begin, range.address),
                  std::max(contested_.end, range.address + range.size)};
  }
  ring_.worker_is_placing.store(0);
  return !unreported;
}

void PayloadQueue::AmendPayloads(uint64_t address, const Pieces& data) {
  ReadConsumer();
  for (uint32_t i = consumed_; i != placed_; ++i) {
    const Entry entry = At(i);
    const MutableBytes payload = PayloadOf(entry);
    const uint64_t begin = std::max(address, entry.address);
    const uint64_t end = std::min(address + data.size(), entry.address + payload.size());
    for (uint64_t at = begin, size = 0; at < end; at += size) {
      const Bytes part = data.From(at - address);
      size = std::min<uint64_t>(part.size(), end - at);
      std::memmove(&payload[at - entry.address], part.data(), size);
    }
    if (begin < end) ring_.amendments.fetch_add(1);
  }
}

void PayloadQueue::OnExpiry(Time now) {
  ReadConsumer();
  if (placed_ == added_) return;
  if (static_cast<int32_t>(placed_ - added_at_last_expiry_) < 0) {
    PlaceAll();
    suspended_until_ = now + kSuspension;
    return;
  }
  added_at_last_expiry_ = added_;
  loop_.timers().ArmBy(*this, now + kPatience);
}

}  // namespace verbsd::datapath
