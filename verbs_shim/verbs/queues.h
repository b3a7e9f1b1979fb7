#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <span>

#include "verbs_shim/abi/messages.h"
#include "verbs_shim/core/process.h"
#include "verbs_shim/core/support.h"

// The application's ends of the rings. The shim posts and polls in the provider's place: that
// mends the provider's faults once for all its versions, and keeps a request to one cache line.
namespace verbsd::shim {

// A part of the arena. A forked child does not get it.
class SharedMemory {
 public:
  SharedMemory() = default;
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() { Unmap(); }

  // Replaces what was mapped. False if it could not.
  bool Map(int arena, uint64_t offset, size_t size);
  void* data() const { return data_; }

 private:
  void Unmap();

  void* data_ = nullptr;
  size_t size_ = 0;
  unsigned generation_ = generation;
};

// The producer's side of a ring. Entries are added, and then published or withdrawn together.
class RingWriter {
 public:
  void Attach(const abi::RingView& ring) {
    ring_ = ring;
    published_ = next_ = ring.header().producer.load();
    released_ = ring.header().consumer.load();
  }
  bool attached() const { return ring_.slots() != 0; }
  abi::RingHeader& header() const { return ring_.header(); }
  bool is_empty() const { return header().consumer.load() == header().producer.load(); }

  // Null if the ring is full.
  template <typename Entry>
  Entry* Add() {
    if (next_ - released_ >= ring_.slots()) {
      released_ = header().consumer.load(std::memory_order_acquire);
      if (next_ - released_ >= ring_.slots()) return nullptr;
    }
    return ring_.At<Entry>(next_++);
  }
  void WithdrawLast() { --next_; }
  void WithdrawAll() { next_ = published_; }

  // A full fence, so the caller can then ask whether the worker needs telling. False if there was
  // nothing to publish.
  bool Publish() {
    if (published_ == next_) return false;
    header().producer.store(published_ = next_);
    return true;
  }

 private:
  abi::RingView ring_;
  uint32_t next_ = 0;
  uint32_t published_ = 0;
  uint32_t released_ = 0;  // As last seen.
};

struct ReceiveQueue {
  SpinLock lock;
  RingWriter ring;
  uint32_t max_sge = 0;
};

struct Srq : Allocated {
  SharedMemory memory;
  ReceiveQueue queue;
};

struct Cq;

struct Qp : Allocated {
  uint32_t number = 0;
  std::array<Cq*, 2> cqs{};
  SharedMemory memory;
  ReceiveQueue receives;

  SpinLock send_lock;
  RingWriter sends;
  uint32_t opcodes = 0;
  uint32_t max_send_sge = 0;
  uint32_t max_inline_data = 0;
  // Between ibv_wr_start and ibv_wr_complete: the request being built, and the first error.
  abi::SendEntry* building = nullptr;
  int error = 0;

  ibv_qp_state state() const { return static_cast<ibv_qp_state>(sends.header().qp_state.load()); }
};

struct Cq : Allocated {
  ibv_cq_ex* object = nullptr;  // The provider makes room for the extended form in every CQ.
  SharedMemory memory;
  // A program may arm a CQ in the middle of a batch that holds `lock`. Resizing takes both.
  SpinLock lock;
  SpinLock arm_lock;
  abi::RingView ring;
  uint32_t polled = 0;
  uint32_t produced = 0;  // As last seen.
  std::atomic<uint32_t> empty_polls = 0;
  std::atomic<uint32_t> purges_due = 0;  // By QPs that other threads are destroying.
  ibv_wc current{};                      // Between ibv_start_poll and ibv_end_poll.
};

struct Ah : Allocated {
  abi::AddressVector address{};
};

// Takes a destroyed QP's completions out of a CQ, as hardware's providers do. libfabric counts on
// that, and would follow them to what it has freed.
void Purge(Cq& cq, uint32_t qp_number);

// These point the library's objects at the shim's functions.
void TakeOverPosting(ibv_context& context);
void TakeOverPolling(ibv_context& context);
void TakeOver(ibv_qp_ex& qp, uint64_t send_operations);
void TakeOver(ibv_cq_ex& cq);

}  // namespace verbsd::shim
