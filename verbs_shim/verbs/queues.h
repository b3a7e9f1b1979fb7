#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>

#include "verbs_shim/abi/messages.h"
#include "verbs_shim/check/queues.h"
#include "verbs_shim/core/support.h"
#include "verbs_shim/memory/placer.h"

// The application's ends of the rings. The shim posts and polls in the rxe provider's place, which
// avoids the bugs of all the provider's versions, and fits a WR in one cache line.
namespace verbsd::shim {

// The producer's side of a ring. Entries are added, and then published or withdrawn together.
class RingWriter {
 public:
  void Attach(const abi::RingView& ring) {
    ring_ = ring;
    published_ = next_ = ring.header().producer.load();
    cached_consumer_ = ring.header().consumer.load();
  }
  bool attached() const { return ring_.slots() != 0; }
  abi::RingHeader& header() const { return ring_.header(); }
  bool is_empty() const { return header().consumer.load() == header().producer.load(); }

  // Returns null if the ring is full.
  template <typename Entry>
  Entry* Add() {
    if (next_ - cached_consumer_ >= ring_.slots()) {
      cached_consumer_ = header().consumer.load(std::memory_order_acquire);
      if (next_ - cached_consumer_ >= ring_.slots()) return nullptr;
    }
    return ring_.At<Entry>(next_++);
  }
  uint32_t unpublished() const { return next_ - published_; }
  template <typename Entry>
  void ForEachUnpublished(auto visit) const {
    for (uint32_t index = published_; index != next_; ++index) visit(*ring_.At<Entry>(index));
  }
  void WithdrawLast() { --next_; }
  void WithdrawAll() { next_ = published_; }

  // Returns whether there were any entries. The store is a full fence, so the caller can then read
  // `notify` to see whether to ring the doorbell.
  bool Publish() {
    if (published_ == next_) return false;
    published_ = next_;
    header().producer.store(next_);
    return true;
  }

 private:
  abi::RingView ring_;
  uint32_t next_ = 0;
  uint32_t published_ = 0;
  uint32_t cached_consumer_ = 0;
};

struct ReceiveQueue {
  SpinLock lock;
  RingWriter ring;
  uint32_t max_sge = 0;
  CheckedQueue* checked = nullptr;
};

// Each kind of queue has a `checked` only under `verbsctl run --check`.
struct Srq : NoThrowNew {
  ibv_srq* object = nullptr;
  std::unique_ptr<CheckedQueue> checked;
  void* memory = nullptr;
  ReceiveQueue queue;
  uint32_t number = 0;  // Only an XRC SRQ has one.
};

struct Cq;

struct Qp : NoThrowNew {
  ibv_qp* object = nullptr;
  uint32_t number = 0;
  std::array<Cq*, 2> cqs{};
  void* memory = nullptr;
  ReceiveQueue receives;

  SpinLock send_lock;
  RingWriter sends;
  std::unique_ptr<CheckedQp> checked;
  uint32_t opcodes = 0;
  uint32_t max_send_sge = 0;
  uint32_t max_inline_data = 0;
  // Between ibv_wr_start and ibv_wr_complete: the WR being built, and the first error.
  abi::SendEntry* building = nullptr;
  int error = 0;

  ibv_qp_state state() const { return static_cast<ibv_qp_state>(sends.header().qp_state.load()); }
};

struct Cq : NoThrowNew {
  ibv_cq_ex* object = nullptr;
  Placer* placer = nullptr;
  Checker* checker = nullptr;
  std::unique_ptr<CheckedCq> checked;
  void* memory = nullptr;
  // A program may arm the CQ while its ibv_start_poll holds `lock`. Resizing takes both locks.
  SpinLock lock;
  SpinLock arm_lock;
  abi::RingView ring;
  uint32_t consumer = 0;
  uint32_t cached_producer = 0;
  std::atomic<uint32_t> pending_purges = 0;  // Counts the CQ's QPs that are being destroyed.
  abi::CompletionEntry current{};            // Between ibv_start_poll and ibv_end_poll.
};

struct Ah : NoThrowNew {
  abi::AddressVector address{};
};

// Removes the completions of a QP that is destroyed or reset, as hardware providers do. libfabric
// relies on that, and would otherwise follow them to memory that it has freed. `checked_srq` may be
// null.
void PurgeCompletions(Cq& cq, uint32_t qp_number, CheckedQueue* checked_srq);

// These replace the provider's function pointers with the shim's.
void InstallPostOps(ibv_context& context);
void InstallPollOps(ibv_context& context);
void InstallQpExOps(ibv_qp_ex& qp, uint64_t send_operations);
void InstallCqExOps(ibv_cq_ex& cq);

}  // namespace verbsd::shim
