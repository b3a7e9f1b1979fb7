#include "datapath/worker/worker.h"

#include <thread>

#include <gtest/gtest.h>

#include "datapath/eal/mbuf.h"
#include "datapath/memory/word_reservation.h"
#include "datapath/roce/roce_qp.h"
#include "datapath/worker/pause.h"

// A worker and its parts, with the test in the place of the shim and of the control thread.
namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

rte_mempool* Pool() {
  static const Dpdk* const one_per_process = new Dpdk({});
  return one_per_process->pool();
}

// A RoCE device with one UD QP. A QP in error completes each receive as soon as it has a turn.
struct FailedQp {
  explicit FailedQp(WorkerParts& worker) : parts(worker) { qp.state_machine().Fail(); }

  void PostReceiveAndRing() const {
    abi::RingView(qp.block().data(), qp.layouts()[1]).header().producer.fetch_add(1);
    doorbells.rung[0].store(1);
    doorbells.summary[0].store(1);
  }
  uint32_t completions() const {
    return abi::RingView(cq.block().data(), cq.layout()).header().producer.load();
  }

  WorkerParts& parts;
  EventLoop control;
  NeighbourCache::Requests neighbour_requests{control, nullptr};
  MessageQueue<ReceivedMad> mads{control, nullptr};
  WorkerInterface netdev{parts.interfaces, neighbour_requests};
  Counters counters;
  IncidentDesk incidents{"test", control, nullptr};
  WorkerDevice device{7, netdev, counters, incidents};
  roce::PeerTable peers{1};
  RocePort port{parts.roce, device, {}, peers, mads};
  Arena arena;
  Context context{parts.services(), device, arena, {}, {}};
  Mapping first_block{arena.fd(), sizeof(abi::Doorbells)};
  abi::Doorbells& doorbells = *reinterpret_cast<abi::Doorbells*>(first_block.bytes().data());
  Cq cq{context, 0, 4, nullptr, false};
  RoceQp qp{context,
            {.number = wire::QpNumber{2},
             .type = IBV_QPT_UD,
             .capacity = {4, 4},
             .send_cq = &cq,
             .receive_cq = &cq},
            port};
};

// The parts of two workers, which the test drives without their threads.
class Parts : public testing::Test {
 protected:
  struct Recorder : Mailbox::Recipient {
    void OnForwarded(Bytes ip, uint32_t note) override { received.emplace_back(ip[0], note); }
    PortCounters& counters() override { return drops; }
    std::vector<std::pair<uint8_t, uint32_t>> received;
    PortCounters drops;
  };

  static std::deque<Inbox> TwoInboxes() {
    Pool();
    std::deque<Inbox> made;
    for (const size_t worker : {0, 1}) made.emplace_back(worker);
    return made;
  }

  std::deque<Inbox> inboxes = TwoInboxes();
  std::unique_ptr<WorkerParts> first = std::make_unique<WorkerParts>(Pool(), inboxes, 0);
  std::unique_ptr<WorkerParts> second = std::make_unique<WorkerParts>(Pool(), inboxes, 1);
};

TEST_F(Parts, TheSchedulerSeesOnlyTheDoorbellsThatItPolls) {
  const auto failed = std::make_unique<FailedQp>(*first);
  Scheduler& scheduler = first->scheduler;
  scheduler.RunQps(Now());
  failed->PostReceiveAndRing();
  EXPECT_FALSE(scheduler.PollDoorbells());
  EXPECT_FALSE(scheduler.is_polling_all());

  scheduler.StartPolling(failed->context);
  EXPECT_TRUE(scheduler.is_polling_all());
  EXPECT_TRUE(scheduler.StopPolling());
  EXPECT_EQ(failed->completions(), 0);
  scheduler.RunQps(Now());
  EXPECT_EQ(failed->completions(), 1);
}

// A QP that always has more to send. At each turn it adds its name to `turns`. One named
// `+` also tries an atomic on `word`.
uint64_t word = 0;
class BusyQp : public Qp {
 public:
  BusyQp(Context& context, const Spec& spec, char name, std::string& turns) : Qp(context, spec) {
    Adopt(std::make_unique<Sender>(Parts(), name, turns));
    Qp::Wake();
  }

 private:
  struct Sender : verbs::QueuePair {
    Sender(const verbs::QpParts& parts, char name, std::string& turns)
        : QueuePair(parts), name_(name), turns_(turns) {}
    uint32_t Transmit(Time now, uint32_t budget) override { return SendPackets(now, budget); }
    uint32_t SendPackets(Time /*now*/, uint32_t budget) override {
      turns_ += name_;
      if (name_ == '+')
        domain().memory.Update({.pages = {0, AsMutableBytes(word)}}, {.operand = 1});
      return budget;
    }
    bool has_sends_in_progress() const override { return true; }
    void Abandon() override {}

   private:
    char name_;
    std::string& turns_;
  };

  void Modify(const ibv_qp_attr&, unsigned, const wire::Flow&) override {}
  std::string peer() const override { return ""; }
  Ends ends() const override { return {}; }
  wire::IpAddress local_address() const override { return {}; }
  uint32_t mtu() const override { return 0; }
  Qp* LocalPeer() const override { return nullptr; }
};

// An open device with a busy QP for each letter of `names`.
struct BusyProgram {
  BusyProgram(const FailedQp& beside, std::string_view names, std::string& turns)
      : context(beside.parts.services(), beside.device, arena, {}, {}) {
    for (const char name : names) {
      const Qp::Spec spec{.handle = static_cast<uint32_t>(qps.size()),
                          .number = wire::QpNumber{static_cast<uint32_t>(name)},
                          .capacity = {4, 4},
                          .send_cq = &cq,
                          .receive_cq = &cq};
      qps.emplace_back(context, spec, name, turns);
    }
  }

  Arena arena;
  Context context;
  Cq cq{context, 0, 4, nullptr, false};
  std::deque<BusyQp> qps;
};

TEST_F(Parts, OpenDevicesTakeTurnsAndSoDoTheQpsOfEach) {
  const auto device = std::make_unique<FailedQp>(*first);
  std::string turns;
  const auto run = [&](size_t count) {
    for (turns.clear(); turns.size() < count;) first->scheduler.RunQps(Now());
    return turns;
  };
  const auto many = std::make_unique<BusyProgram>(*device, "abcd", turns);
  EXPECT_EQ(run(2), "ab");
  auto one = std::make_unique<BusyProgram>(*device, "X", turns);
  EXPECT_EQ(run(8), "XcXdXaXb") << "a newcomer goes before the device that has just had a turn";
  one.reset();
  EXPECT_EQ(run(4), "cdab");
}

TEST_F(Parts, AnAtomicWhoseWordIsInUseHoldsUpOnlyItsOwnQp) {
  const auto device = std::make_unique<FailedQp>(*first);
  std::string turns;
  const auto program = std::make_unique<BusyProgram>(*device, "+b", turns);
  const auto run_until = [&](auto condition) {
    while (!condition()) {
      first->loop.timers().Advance(Now());
      first->scheduler.RunQps(Now());
    }
  };
  {
    const WordReservation of_another_worker(0);
    run_until([&] { return std::ranges::count(turns, '+') == 3; });
    EXPECT_EQ(word, 0);
    EXPECT_TRUE(turns.starts_with("+b")) << turns;
  }
  run_until([] { return word != 0; });
}

TEST_F(Parts, TheMailboxDeliversByDeviceIdAndDropsWhatIsForARemovedDevice) {
  Recorder kept, removed;
  second->mailbox.Add(3, removed);
  second->mailbox.Add(900, kept);
  const unsigned buffers = rte_mempool_avail_count(Pool());
  first->mailbox.Post(1, 3, 1, AsBytes(uint8_t{10}));
  first->mailbox.Post(1, 900, 2, AsBytes(uint8_t{20}));
  EXPECT_FALSE(second->mailbox.Receive());

  first->mailbox.Flush();
  second->mailbox.Remove(3);
  EXPECT_FALSE(inboxes[1].AnnounceSleep());
  EXPECT_TRUE(second->mailbox.Receive());
  EXPECT_EQ(kept.received, (decltype(kept.received){{20, 2}}));
  EXPECT_TRUE(removed.received.empty());
  EXPECT_EQ(rte_mempool_avail_count(Pool()), buffers);
}

TEST(EventLoop, ATimerThatThrowsDoesNotStopOthersFromFiring) {
  const auto loop = std::make_unique<EventLoop>();
  bool fired = false;
  const Time due = Now() + 1ms;
  const EventLoop::Timeout throws(*loop, due, [] { throw std::runtime_error("on purpose"); });
  const EventLoop::Timeout fires(*loop, due, [&] { fired = true; });
  while (fires.is_linked()) loop->RunOnce();
  EXPECT_TRUE(fired);
}

// The shim writes no eventfd while the worker polls, so nothing would ever wake it for this post.
TEST(Worker, ADoorbellThatRingsJustBeforeItSleepsIsAnswered) {
  const auto workers = std::make_unique<Workers>(
      Pool(), std::vector<Worker::Options>{{.idle = {.may_spin = false}}});
  Worker& worker = (*workers)[0];
  worker.Start();
  WorkerOwned<FailedQp> owned;
  WorkerOwned<EventLoop::Timeout> timer;
  const FailedQp* failed = nullptr;
  {
    const Pause pause(worker);
    owned = {pause, std::make_unique<FailedQp>(*pause)};
    FailedQp& made = owned.Get(pause);
    pause->scheduler.RunQps(Now());
    // Timers run on the worker's thread, after the burst has polled the doorbells.
    timer = {pause, std::make_unique<EventLoop::Timeout>(pause->loop, Now(), [&made] {
               made.parts.scheduler.StartPolling(made.context);
               made.PostReceiveAndRing();
             })};
    failed = &made;
  }
  for (const Time limit = Now() + 20s; failed->completions() == 0 && Now() < limit;) {
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_EQ(failed->completions(), 1);
}

}  // namespace
}  // namespace verbsd::datapath
