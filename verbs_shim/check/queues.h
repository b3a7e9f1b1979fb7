#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <span>

#include "verbs_shim/abi/rings.h"
#include "verbs_shim/check/checker.h"

// The queues as a NIC has them: each holds what the program asked for and no more, and a WR keeps
// its slot and its buffers until the program has polled its completion, or a later one.
namespace verbsd::shim {

struct CheckedCq : NoThrowNew {
  explicit CheckedCq(const void* cq, uint32_t asked) : object(cq), size(asked) {}

  const void* const object;
  std::atomic<uint32_t> size;
  uint32_t promised = 0;  // The completions that the QPs' outstanding WRs will bring.
  Findings findings;
};

// A send queue, a receive queue or an SRQ.
class CheckedQueue : public NoThrowNew, public CheckListHook {
 public:
  enum class Kind : uint8_t { kSend, kReceive, kShared };

  struct Spec {
    Kind kind;
    uint64_t name;  // A QP's number, or an SRQ's address.
    uint32_t pd, depth, max_sge, max_inline_data;
    bool signals_all = true;
    CheckedCq* cq;                       // An SRQ has none.
    const std::atomic<uint32_t>* state;  // The QP's.
  };

  CheckedQueue(Checker& checker, const Spec& spec);
  ~CheckedQueue();

  const Spec& spec() const { return spec_; }
  void Resize(uint32_t depth) { spec_.depth = depth; }
  // The completions of an XRC SRQ come through QPs that the checker does not know.
  void StopTracking() { is_tracking_ = false; }

  // Returns whether a NIC would have a slot for another WR, beyond `unposted` that are being built.
  bool HasSlot(uint32_t unposted) const;
  // Call this if not, and say whether any of those is signalled. It returns whether the WR may be
  // posted all the same.
  bool Overflow(uint32_t unposted, bool has_signalled);
  // Call these for each list and each piece of inline data, even one that is refused.
  void CheckList(size_t count);
  void CheckInline(size_t size);
  // Call these before the daemon can see the entry. They give its SGEs the daemon's keys.
  void Post(abi::SendEntry& entry);
  void Post(abi::ReceiveEntry& entry);
  // The completion of one of an SRQ's WRs has gone with its QP.
  void OnPurged(uint64_t wr_id);

  // This needs the CheckLock.
  void OnBufferGone(Use& use, const char* call, const char* how);

 private:
  friend CheckedQp;

  struct Request {
    uint64_t wr_id;
    std::span<ibv_sge> sges;
    bool is_signalled;
    bool is_written;
  };

  const char* call() const;
  bool is_live() const;
  bool HasRoomFor(uint32_t unposted) const;
  void Add(const Request& request);
  void Watch(Use& use, abi::PageRange bytes);
  void CheckCq();
  void OnSendCompletion(const ibv_wc& completion);
  void OnReceiveCompletion(uint64_t wr_id);
  void OnAnswered();
  void CheckUnchanged(Use& use);
  // Removes the WR that starts at `first`, and returns whether it was signalled.
  bool Retire(Use& first);
  void Clear();

  Checker& checker_;
  Spec spec_;
  std::array<char, 32> name_{};
  Findings findings_;
  bool is_tracking_ = true;
  boost::intrusive::list<Use> uses_;
  uint32_t requests_ = 0;
  uint32_t signalled_ = 0;
  // This many at the end of `uses_` are newer than the QP's last receive.
  uint32_t unanswered_ = 0;
  // An SRQ's QPs, by their unused receive queues.
  boost::intrusive::list<CheckedQueue, boost::intrusive::base_hook<CheckListHook>> users_;
};

struct CheckedQp : NoThrowNew {
  // `shared` is the QP's SRQ, or null.
  CheckedQp(Checker& of, const CheckedQueue::Spec& send, const CheckedQueue::Spec& receive,
            CheckedQueue* shared);
  ~CheckedQp();

  void OnReset();
  // This needs the CheckLock.
  void OnCompletion(const ibv_wc& completion);

  Checker& checker;
  CheckedQueue sends, receives;
  CheckedQueue* const srq;
  Checker::QpEntry entry;
};

}  // namespace verbsd::shim
