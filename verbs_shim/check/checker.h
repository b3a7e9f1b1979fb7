#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

#include "verbs_shim/check/buffers.h"
#include "verbs_shim/check/report.h"

namespace verbsd::shim {

class Checker;
struct CheckedQp;

// An MR, for as long as it is registered.
struct CheckedMr : NoThrowNew, CheckSetHook {
  struct Spec {
    uint32_t rkey, pd, access;
    uint64_t start, iova, length;
  };

  // This reports an MR that is beyond the limit on locked memory.
  CheckedMr(Checker& of, const Spec& registered, const char* call);
  ~CheckedMr();

  // Reports the WRs that use the MR, which `call` is taking away.
  void OnWithdrawn(const char* call) const;

  Checker& checker;
  const Spec spec;
};

// The checker's view of one device context.
class Checker : public NoThrowNew, public CheckListHook {
 public:
  // The keys of an MR are one number here, and on most NICs. So that a program which relies on that
  // is found out, the lkey that it gets differs in this bit, which the checker takes out again.
  static constexpr uint32_t kLkeyBit = 0x80;

  explicit Checker(Connection& connection);
  ~Checker();

  Connection& connection() const { return connection_; }
  void OnCompletion(const ibv_wc& completion);

  // Call this before memory is freed or unmapped, if any buffer is being watched.
  static bool is_watching_buffers() {
    return Buffers::watched_in_process.load(std::memory_order_relaxed) != 0;
  }
  static void OnRelease(const char* call, abi::PageRange bytes);
  static void ResetInChild();

 private:
  friend CheckedMr;
  friend CheckedQp;
  friend CheckedQueue;

  struct KeyOf {
    using type = uint32_t;
    type operator()(const CheckedMr& mr) const { return mr.spec.rkey; }
  };
  struct QpEntry : CheckSetHook {
    uint32_t number;
    CheckedQp* qp;
  };
  struct NumberOf {
    using type = uint32_t;
    type operator()(const QpEntry& entry) const { return entry.number; }
  };

  // Gives an SGE the key that the daemon knows. Returns why it may not be used, or else null and
  // its addresses.
  const char* Translate(ibv_sge& sge, uint32_t pd, bool is_written, abi::PageRange& bytes) const;

  Connection& connection_;
  Buffers buffers_;
  boost::intrusive::multiset<CheckedMr, boost::intrusive::key_of_value<KeyOf>> mrs_;
  boost::intrusive::multiset<QpEntry, boost::intrusive::key_of_value<NumberOf>> qps_;
  std::array<uint32_t, 1024> stale_keys_{};  // Those of the last MRs that were deregistered.
  size_t deregistered_ = 0;
};

}  // namespace verbsd::shim
