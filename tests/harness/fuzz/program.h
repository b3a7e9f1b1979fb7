#pragma once

#include <set>

#include "tests/harness/fuzz/input.h"
#include "tests/harness/sim/host.h"

namespace verbsd::fuzz {

// Lets time pass, but for a bounded number of events: an RNR retry can go on for ever.
void PassTime(sim::Network& network, Duration duration);
Duration ChooseDuration(Input& input);

// The application of one simulated QP, of either transport. It posts what the input says, and
// checks that requests complete once and in order, and that only its writable region changes.
class Program {
 public:
  static constexpr uint32_t kMemorySize = 20 << 10;

  struct Place {
    uint64_t address;
    uint32_t key;
  };

  // Replaces the host's keys with its own, which are the same on every host.
  Program(Input& input, sim::Application& application);

  // For an access of that length: mostly allowed, and otherwise often nearly so.
  Place ChoosePlace(uint32_t length);
  uint32_t ChooseKey();
  uint32_t ChooseLength();

  // `finish` may add what only the transport knows.
  void PostSend(
      std::initializer_list<verbs::Operation> operations,
      const std::function<void(verbs::SendRequest&)>& finish = [](auto&) {});
  void PostReceive();
  // Takes the writable region away or gives it back, or does that to some of its pages.
  void ChangeMemory();

  // A reset discards requests without completing them.
  void OnReset() { owed_.clear(); }
  // For a QP in the error state.
  void CheckEnd() const;

 private:
  std::vector<ibv_sge> ChooseList(uint32_t length);
  void OnCompletion(const ibv_wc& completion, uint64_t& latest);

  Input& input_;
  sim::Application& application_;
  sim::Host& host_;
  const Buffer untouched_;
  uint64_t next_id_ = 1;
  uint64_t latest_send_ = 0;
  uint64_t latest_receive_ = 0;
  std::set<uint64_t> owed_;
};

}  // namespace verbsd::fuzz
