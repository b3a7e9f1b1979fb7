#pragma once

#include <set>

#include "tests/harness/fuzz/input.h"
#include "tests/harness/sim/host.h"

namespace verbsd::fuzz {

// Advances the clock, but by a bounded number of events, since RNR retries can go on for ever.
void PassTime(sim::Network& network, Duration duration);
Duration ChooseDuration(Input& input);

// The application of one simulated QP, of either transport. It posts what the input says, and
// checks that requests complete once and in order, and that only its writable region changes.
class Program {
 public:
  static constexpr uint32_t kMemorySize = 20 << 10;

  struct Target {
    uint64_t address;
    uint32_t key;
  };

  // Replaces the host's keys with its own, which are the same on every host.
  Program(Input& input, sim::Application& application);

  // Chooses an address and key for an access. Most are valid, and many others are nearly valid.
  Target ChooseTarget(uint32_t length);
  uint32_t ChooseKey();
  uint32_t ChooseLength();

  // `finish` may add what only the transport knows.
  void PostSend(
      std::initializer_list<verbs::Operation> operations,
      const std::function<void(verbs::SendRequest&)>& finish = [](auto&) {});
  void PostReceive();
  // Deregisters or registers the writable MR, or changes how much of memory is unmapped.
  void ChangeMemory();

  // A reset discards requests without completing them.
  void OnReset() { must_complete_.clear(); }
  // Runs the final checks. The QP must be in the error state.
  void CheckEnd() const;

 private:
  std::vector<ibv_sge> ChooseList(uint32_t length);
  void OnCompletion(const ibv_wc& completion, uint64_t& latest);

  Input& input_;
  sim::Application& application_;
  sim::Host& host_;
  const Buffer initial_memory_;
  uint64_t next_id_ = 1;
  uint64_t latest_send_ = 0;
  uint64_t latest_receive_ = 0;
  std::set<uint64_t> must_complete_;
};

}  // namespace verbsd::fuzz
