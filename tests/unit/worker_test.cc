#include "datapath/worker/worker.h"

#include <thread>

#include <gtest/gtest.h>

// A real worker, with the test in the place of the shim.
namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

class OneWorker : public testing::Test {
 protected:
  // It runs on the worker's thread, after the burst has looked at the doorbells.
  struct Interjection : Timer {
    void OnExpiry(Time /*now*/) override { action(); }
    std::function<void()> action;
  };

  static const Dpdk& Environment() {
    static const Dpdk* const one_per_process = new Dpdk({});
    return *one_per_process;
  }

  OneWorker() { worker.Start(); }
  ~OneWorker() override { worker.Stop(); }

  void PostReceive() const {
    abi::RingView(qp.block().data(), qp.layouts()[1]).header().producer.fetch_add(1);
  }

  bool ComesToHold(uint32_t completions) const {
    const abi::RingView ring(cq.block().data(), cq.layout());
    for (const Time limit = Now() + 20s; Now() < limit; std::this_thread::sleep_for(1ms)) {
      if (ring.header().producer.load() == completions) return true;
    }
    return false;
  }

  UniqueFd control = MakeEventFd();
  Worker::Team team;
  Worker& worker = *team.emplace_back(std::make_unique<Worker>(
      Environment(), team, 1, Worker::Options{PollContext::kInterrupt, {}, control.get()}));
  Arena arena;
  Context context{worker, worker.AddPort(), arena, {}, {}, "test"};
  Mapping first_block{arena.fd(), sizeof(abi::Doorbells)};
  abi::Doorbells& doorbells = *reinterpret_cast<abi::Doorbells*>(first_block.bytes().data());
  Cq cq{context, 0, 4, nullptr, false};
  Qp qp{context,
        {.number = 2, .type = IBV_QPT_UD, .capacity = {4, 4}, .send_cq = &cq, .receive_cq = &cq}};
  Interjection interjection;
};

// The shim writes no eventfd while the worker attends, so nothing would ever wake it for this post.
TEST_F(OneWorker, ADoorbellThatRingsJustBeforeItSleepsIsAnswered) {
  {
    // A QP in error completes each receive as soon as it has a turn.
    const Worker::Pause pause(worker);
    PostReceive();
    qp.state_machine().Fail();
  }
  ASSERT_TRUE(ComesToHold(1));

  interjection.action = [this] {
    worker.Attend(context);
    PostReceive();
    doorbells.rung[0].store(1);
    doorbells.summary[0].store(1);
  };
  {
    const Worker::Pause pause(worker);
    worker.timers().ArmBy(interjection, worker.now());
  }
  EXPECT_TRUE(ComesToHold(2));
}

}  // namespace
}  // namespace verbsd::datapath
