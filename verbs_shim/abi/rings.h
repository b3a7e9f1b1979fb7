#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <ctime>

// The memory that an application shares with its worker. The application can write all of it, so
// the daemon keeps private copies of each ring's layout and its own index, and checks all it reads.
namespace verbsd::abi {

inline constexpr size_t kCacheLine = 64;

// Indices are free-running: an entry's slot is its index modulo the slot count, a power of two.
struct RingHeader {
  alignas(kCacheLine) std::atomic<uint32_t> producer;
  alignas(kCacheLine) std::atomic<uint32_t> consumer;
  // Send ring: 1 once the worker has found it empty, so the next post must ring the doorbell.
  // Completion ring: an Arm value.
  alignas(kCacheLine) std::atomic<uint32_t> notify;
  // Send ring only: the ibv_qp_state.
  std::atomic<uint32_t> qp_state;
};

enum Arm : uint32_t { kDisarmed = 0, kArmedForSolicited = 1, kArmedForAny = 3 };

// `offset` is from the start of the part of the arena that belongs to the ring's QP, CQ or SRQ.
struct RingLayout {
  uint32_t offset = 0;
  uint32_t slots = 0;
  uint32_t stride = 0;

  size_t size() const { return sizeof(RingHeader) + size_t{slots} * stride; }
};

class RingView {
 public:
  RingView() = default;
  RingView(void* object, const RingLayout& layout)
      : header_(reinterpret_cast<RingHeader*>(static_cast<uint8_t*>(object) + layout.offset)),
        slots_(layout.slots),
        stride_(layout.stride) {}

  RingHeader& header() const { return *header_; }
  uint32_t slots() const { return slots_; }
  uint32_t stride() const { return stride_; }

  template <typename Entry>
  Entry* At(uint32_t index) const {
    return reinterpret_cast<Entry*>(reinterpret_cast<uint8_t*>(header_ + 1) +
                                    size_t{index & (slots_ - 1)} * stride_);
  }

 private:
  RingHeader* header_ = nullptr;
  uint32_t slots_ = 0;
  uint32_t stride_ = 0;
};

// Each UD WR holds a copy of its address handle's contents, so the AH may be destroyed at once.
struct AddressVector {
  std::array<uint8_t, 16> destination_gid;
  uint32_t flow_label;
  uint8_t source_gid_index;
  uint8_t hop_limit;
  uint8_t traffic_class;

  // `route` is any of the structures that rdma-core and the kernel have for a global route.
  static AddressVector From(const auto& route) {
    AddressVector vector{
        {}, route.flow_label, route.sgid_index, route.hop_limit, route.traffic_class};
    std::memcpy(vector.destination_gid.data(), &route.dgid, vector.destination_gid.size());
    return vector;
  }
};

// A send WR. It is followed by `count` ibv_sge, or with IBV_SEND_INLINE by `count` bytes. With one
// SGE, or 16 inline bytes, it fills one cache line.
struct SendEntry {
  uint64_t wr_id;
  uint8_t opcode;  // ibv_wr_opcode
  uint8_t flags;   // ibv_send_flags
  uint16_t count;
  uint32_t immediate_or_key;
  union {
    struct {
      uint64_t address;
      uint32_t rkey;
      uint32_t flush_type : 4;
      uint32_t flush_level : 4;
      uint32_t srq : 24;
      uint64_t compare_or_add;  // For a FLUSH, its length.
      uint64_t swap;
    } remote;
    struct {
      uint32_t window_key;
      uint32_t new_key;
      uint32_t region_key;
      uint32_t access;
      uint64_t address;
      uint64_t length;
    } bind;
    struct {
      AddressVector address;
      uint32_t qp;
      uint32_t qkey;
    } datagram;
  };
};
static_assert(sizeof(SendEntry) + sizeof(ibv_sge) == kCacheLine);

inline constexpr uint8_t kOpcodeFlush = 14;

// `opcodes` has a bit for each opcode that a QP supports.
constexpr bool HasOpcode(uint32_t opcodes, unsigned opcode) {
  return opcode < 32 && (opcodes >> opcode & 1) != 0;
}

// IBV_SEND_INLINE applies only to the opcodes for which this is true.
constexpr bool SendsData(unsigned opcode) {
  return opcode <= IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_SEND_WITH_INV ||
         opcode == IBV_WR_ATOMIC_WRITE;
}

// A receive WR. It is followed by `count` ibv_sge.
struct ReceiveEntry {
  uint64_t wr_id;
  uint32_t count;
};

// The clock of completion timestamps, which the daemon and the shim each read for themselves.
inline constexpr clockid_t kDeviceClock = CLOCK_MONOTONIC;
inline constexpr uint64_t kDeviceClockKhz = 1'000'000;

inline uint64_t NanosecondsOn(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<uint64_t>(now.tv_sec * 1'000'000'000 + now.tv_nsec);
}

// The times are set only if the CQ has timestamps.
struct CompletionEntry : ibv_wc {
  uint64_t device_time;
  uint64_t wall_time;
};
static_assert(sizeof(CompletionEntry) == kCacheLine);

// What a context's worker is doing, and so what must wake it. The shim sets kPolling when it does.
enum WorkerState : uint32_t {
  kAsleep = 0,  // A post wakes it, through the eventfd.
  kDozing,      // So does the program's starting to wait.
  kNapping,     // Only that wakes it, through a futex on this word. It soon wakes by itself.
  kPolling,
};

// Where a program and its worker tell each other what they need.
struct Doorbells {
  static constexpr uint32_t kQps = 1 << 15;

  alignas(kCacheLine) std::atomic<uint32_t> worker;  // A WorkerState.
  std::atomic<int32_t> program_cpu;  // Where the program last posted, armed a CQ or waited.

  // A worker on the program's core adds to `news` when it gives the program a reason to run. The
  // program copies that to `waits_after` once it does nothing but poll empty CQs.
  std::atomic<uint32_t> news;
  std::atomic<uint32_t> waits_after;

  // `rung` has a bit for each QP handle, and `summary` a bit for each word of `rung`, so that a
  // worker finds new WRs without reading idle QPs.
  alignas(kCacheLine) std::array<std::atomic<uint64_t>, kQps / 64 / 64> summary;
  std::array<std::atomic<uint64_t>, kQps / 64> rung;
};

}  // namespace verbsd::abi
