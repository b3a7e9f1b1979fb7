#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include <absl/container/flat_hash_set.h>

#include "datapath/fault/spec.h"
#include "datapath/os/message_queue.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::datapath {

// A fault that is in the daemon, with the state that all the QPs which it covers share. Any thread
// may use it.
class Fault {
 public:
  // Only the control thread changes the state. An event or an outage is kArmed while it waits for
  // the WR that sets it off.
  enum class State : uint8_t { kScheduled, kArmed, kActive, kOver };

  // Tells the control thread that a QP has come to that WR, or has met the fault for the last time.
  struct Trigger {
    uint32_t fault;
    wire::QpNumber qp;
  };

  // The packets that one fault may keep waiting, in bytes.
  static constexpr size_t kMaxHeldBytes = size_t{16} << 20;

  // The spec must have a seed.
  Fault(uint32_t id, FaultSpec spec, MessageQueue<Trigger>& triggers)
      : id_(id), spec_(std::move(spec)), triggers_(triggers) {}

  uint32_t id() const { return id_; }
  const FaultSpec& spec() const { return spec_; }
  State state() const { return state_; }
  void set_state(State state) { state_ = state; }

  // Counts a packet, WR or call that the fault is aimed at. Returns false if it awaits another.
  bool TakeTurn() { return !spec_.nth || ++turns_ == *spec_.nth; }
  // The same, for a fault that is armed.
  bool IsSetOff() { return ++turns_ == spec_.nth.value_or(1); }
  void PullTrigger(wire::QpNumber qp) { triggers_.Post({id_, qp}); }
  bool has_had_its_turn() const { return spec_.nth && turns_ >= *spec_.nth; }

  void CountHit() { ++hits_; }
  uint64_t hits() const { return hits_; }
  // Each QP has a sequence of choices of its own, so that their timing does not change them.
  uint32_t NextQpOrdinal() { return qps_++; }

  // Queues a packet for the rate limit, and returns when it has passed. Returns nothing if it would
  // have to wait for longer than `patience`.
  std::optional<Time> Throttle(Time now, verbs::Direction direction, size_t size,
                               Duration patience);
  bool TryHold(size_t bytes);
  void Unhold(size_t bytes) { held_bytes_ -= bytes; }

  // A packet within the daemon that has met the fault as it left must not meet it as it arrives.
  void AddSender(uint64_t end);
  void RemoveSender(uint64_t end);
  bool HasSender(uint64_t end) const;

 private:
  const uint32_t id_;
  const FaultSpec spec_;
  MessageQueue<Trigger>& triggers_;
  std::atomic<State> state_ = State::kScheduled;
  std::atomic<uint64_t> turns_ = 0;
  std::atomic<uint64_t> hits_ = 0;
  std::atomic<uint32_t> qps_ = 0;
  std::atomic<size_t> held_bytes_ = 0;

  mutable std::mutex mutex_;  // It guards the rest.
  std::array<Time, 2> link_free_at_{};
  absl::flat_hash_set<uint64_t> senders_;
};

}  // namespace verbsd::datapath
