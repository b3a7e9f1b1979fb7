#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "protocol/bytes.h"
#include "protocol/wire/ip_address.h"

// A worker shares these structures with `verbsctl capture` and `verbsctl debug`.
namespace verbsd::datapath {

struct CaptureRecord {
  enum class Kind : uint8_t {
    // The body is a RoCE datagram. Its ICRC is left out: local traffic never has one.
    kSent,
    kReceived,
    kUnsent,   // An injected fault has dropped it on its way out.
    kDropped,  // The body is whatever came, from the IP header on.
    // The body is a StreamPosition, and bytes of an iWARP stream.
    kSegmentSent,
    kSegmentReceived,
    kState,       // An ibv_qp_state.
    kEvent,       // An ibv_event_type.
    kCompletion,  // An ibv_wc.
    kFailure,     // The reason, in words.
  };

  static constexpr uint8_t kInjected = UINT8_MAX;

  int64_t unix_time_ns;
  uint32_t size;       // The size of the body that follows.
  uint32_t full_size;  // The body's size before truncation.
  uint32_t qp;         // Zero if the record belongs to no QP.
  int32_t pid;
  uint16_t device;
  Kind kind;
  uint8_t reason = 0;  // For kDropped, a PortCounter or kInjected.
  std::array<uint8_t, 4> padding{};
};

// An iWARP connection, and how many bytes have gone each way on it.
struct StreamPosition {
  wire::IpAddress local;
  wire::IpAddress remote;
  uint16_t local_port = 0;
  uint16_t remote_port = 0;
  uint32_t sent = 0;
  uint32_t received = 0;
};

// Carries records from one worker to one reader, in shared memory. A slow reader loses records and
// never blocks the worker, and one that corrupts the ring harms only itself.
class CaptureRing {
 public:
  static constexpr size_t kSize = size_t{16} << 20;

  void Write(const CaptureRecord& record, Bytes head, Bytes rest) {
    const uint64_t start = written_.load(std::memory_order_relaxed);
    const uint64_t end = start + sizeof record + head.size() + rest.size();
    if (end - read_.load(std::memory_order_acquire) > kSize) {
      return lost_.store(lost() + 1, std::memory_order_relaxed);
    }
    CopyIn(CopyIn(CopyIn(start, AsBytes(record)), head), rest);
    written_.store(end, std::memory_order_release);
  }

  // Copies out the oldest record's header, and returns false if there is none.
  bool Peek(CaptureRecord& record) const {
    if (read_ == written_) return false;
    CopyOut(read_, AsMutableBytes(record));
    return true;
  }
  // Removes that record, and copies out its body. `body` must have the record's size.
  void Take(MutableBytes body) { read_ = CopyOut(read_ + sizeof(CaptureRecord), body); }

  uint64_t lost() const { return lost_.load(std::memory_order_relaxed); }

 private:
  // Each returns the position after the bytes.
  uint64_t CopyIn(uint64_t at, Bytes bytes) {
    const size_t before_wrap = std::min<size_t>(bytes.size(), kSize - at % kSize);
    std::ranges::copy(bytes.first(before_wrap), &data_[at % kSize]);
    std::ranges::copy(bytes.subspan(before_wrap), data_.begin());
    return at + bytes.size();
  }
  uint64_t CopyOut(uint64_t at, MutableBytes bytes) const {
    const size_t before_wrap = std::min<size_t>(bytes.size(), kSize - at % kSize);
    std::copy_n(&data_[at % kSize], before_wrap, bytes.begin());
    std::copy_n(data_.begin(), bytes.size() - before_wrap, bytes.subspan(before_wrap).begin());
    return at + bytes.size();
  }

  alignas(64) std::atomic<uint64_t> written_;
  std::atomic<uint64_t> lost_;
  alignas(64) std::atomic<uint64_t> read_;
  alignas(64) std::array<uint8_t, kSize> data_;
};

// What a reader asks for.
struct CaptureFilter {
  static constexpr uint32_t kAny = UINT32_MAX;

  uint32_t device = kAny;
  uint32_t uid = kAny;
  uint32_t pid = kAny;
  uint32_t qp = kAny;
  uint32_t snap_length = kAny;  // The most bytes to keep of a packet.
  uint32_t trace = 0;           // Nonzero adds states, events, completions and failures.

  bool selects_qps() const { return uid != kAny || pid != kAny || qp != kAny; }
  // A reader that follows no QPs sees all of a device's traffic, even what belongs to no QP.
  bool follows_qps() const { return trace != 0 || selects_qps(); }
};

}  // namespace verbsd::datapath
