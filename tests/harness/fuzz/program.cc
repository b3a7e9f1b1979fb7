#include "tests/harness/fuzz/program.h"

#include <gtest/gtest.h>

#include "tests/harness/sim/refusal.h"

namespace verbsd::fuzz {
namespace {

using namespace std::chrono_literals;
using wire::MemoryKey;

constexpr uint32_t kWritableKey = 0x100, kReadOnlyKey = 0x200, kOtherPdKey = 0x300;
constexpr uint32_t kType1Key = 0x400, kType2Key = 0x500;
constexpr uint32_t kWritableStart = 2048, kWritableSize = 16 << 10;

// The read-only MR and the MR of another PD both overlap the writable MR and extend beyond it.
verbs::Region RegionFor(uint32_t key) {
  const unsigned all = sim::Connection{}.access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
  const bool writable = key == kWritableKey;
  const uint64_t start = sim::Memory::kBase + (writable ? kWritableStart : 0);
  return {.pd = key == kOtherPdKey ? sim::Host::kPd + 1 : sim::Host::kPd,
          .access = key == kReadOnlyKey ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND : all,
          .iova = start,
          .length = writable ? kWritableSize : Program::kMemorySize,
          .start = {start}};
}

}  // namespace

void PassTime(sim::Network& network, Duration duration) {
  const Time end = network.now() + duration;
  int events = 0;
  if (!network.RunUntil([&] { return ++events > 200; }, duration)) {
    network.RunFor(end - network.now());
  }
}

Duration ChooseDuration(Input& input) {
  return input.OneOf<Duration>({50us, 2us, 12us, 300us, 3ms, 25ms, 100ms, 2s, 40s});
}

Program::Program(Input& input, sim::Application& application)
    : input_(input),
      application_(application),
      host_(application.host),
      initial_memory_(host_.memory.bytes) {
  host_.keys = {};
  for (const uint32_t key : {kWritableKey, kReadOnlyKey, kOtherPdKey}) {
    host_.keys.AddRegion(MemoryKey{key}, RegionFor(key));
  }
  host_.keys.AddWindow(MemoryKey{kType1Key}, sim::Host::kPd, IBV_MW_TYPE_1);
  host_.keys.AddWindow(MemoryKey{kType2Key}, sim::Host::kPd, IBV_MW_TYPE_2);
  application.sent.on_push = [this](const ibv_wc& done) { OnCompletion(done, latest_send_); };
  application.received.on_push = [this](const ibv_wc& done) {
    EXPECT_TRUE(must_complete_.contains(done.wr_id)) << "a receive that is not posted completed";
    OnCompletion(done, latest_receive_);
  };
}

uint32_t Program::ChooseKey() {
  if (input_.Byte() < 0xc0) return kWritableKey;
  return input_.Near(input_.OneOf({kType2Key, kType1Key, kReadOnlyKey, kOtherPdKey}));
}

uint32_t Program::ChooseLength() {
  return input_.Flag() ? input_.Below(kWritableSize + 2)
                       : input_.OneOf({8U, 0U, 1U, 256U, 512U, 1024U, 4096U, kWritableSize});
}

Program::Target Program::ChooseTarget(uint32_t length) {
  const uint64_t start = sim::Memory::kBase + kWritableStart;
  const uint64_t last = start + kWritableSize - length;
  const uint64_t address = input_.Rarely() ? 0 : input_.OneOf({start, last, (start + last) / 2});
  return {input_.Near(address), ChooseKey()};
}

std::vector<ibv_sge> Program::ChooseList(uint32_t length) {
  const Target target = ChooseTarget(length);
  std::vector<ibv_sge> list{{target.address, length, target.key}};
  while (list.size() < 8 && input_.Byte() >= 0xc0) {
    const uint32_t more = ChooseLength();
    const Target next = ChooseTarget(more);
    list.push_back({next.address, more, next.key});
  }
  return list;
}

// This posts only WRs that datapath/queues/work_rings.cc would accept.
void Program::PostSend(std::initializer_list<verbs::Operation> operations,
                       const std::function<void(verbs::SendRequest&)>& finish) {
  using enum verbs::Operation;
  if (application_.sends.slots.size() == application_.sends.depth()) return;
  verbs::SendRequest request{
      .wr_id = next_id_++,
      .operation = input_.OneOf(operations),
      .flags = static_cast<uint8_t>((input_.Byte() & 7) ^ IBV_SEND_SIGNALED),
      .status = input_.Byte() == 0xff ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_SUCCESS,
      .immediate_or_key = input_.Near(kType2Key)};
  const bool one_word = request.is_atomic() || request.operation == kAtomicWrite;
  const uint32_t length = one_word ? 8 : ChooseLength();
  const Target target = ChooseTarget(length);
  if (request.operation == kBindWindow) {
    request.bind = {MemoryKey{input_.OneOf({kType2Key, kType1Key})},
                    MemoryKey{input_.Near(0U)},
                    MemoryKey{target.key},
                    sim::Connection{}.access ^ input_.Byte(),
                    target.address,
                    length};
  } else {
    request.remote = {target.address,
                      MemoryKey{target.key},
                      input_.Near<uint8_t>(1) & 0xfU,
                      input_.Near<uint8_t>(0) & 0xfU,
                      0,
                      1};
  }
  finish(request);
  if (request.flags & IBV_SEND_SIGNALED) must_complete_.insert(request.wr_id);

  if (request.is_local() || request.operation == kFlush) {
    if (!request.is_local()) request.length = length;
    application_.Post(request, {});
  } else if (request.operation == kAtomicWrite || (!request.awaits_response() && input_.Rarely())) {
    application_.PostInline(request, Buffer(std::min(length, verbs::kMaxInlineData), 0x11));
  } else {
    std::vector<ibv_sge> list = ChooseList(length);
    if (one_word) list.resize(1);
    application_.Post(request, std::move(list));
  }
}

void Program::PostReceive() {
  must_complete_.insert(next_id_);
  application_.PostReceive(next_id_++, ChooseList(kWritableSize - ChooseLength() % kWritableSize));
}

void Program::ChangeMemory() {
  if (input_.Flag()) {
    host_.memory.unmapped_from = sim::Memory::kBase + kMemorySize - input_.Below(kMemorySize);
  } else if (host_.keys.IsFree(MemoryKey{kWritableKey})) {
    host_.keys.AddRegion(MemoryKey{kWritableKey}, RegionFor(kWritableKey));
  } else {
    sim::RefusalOf([&] { host_.keys.RemoveRegion(MemoryKey{kWritableKey}); }, EBUSY);
  }
}

void Program::OnCompletion(const ibv_wc& completion, uint64_t& latest) {
  EXPECT_GT(completion.wr_id, latest) << "a request completed twice, or out of order";
  EXPECT_LT(completion.wr_id, next_id_);
  latest = completion.wr_id;
  must_complete_.erase(completion.wr_id);
}

void Program::CheckEnd() const {
  EXPECT_TRUE(must_complete_.empty()) << "a request never completed";
  EXPECT_TRUE(application_.sends.slots.empty()) << "a slot was never released";
  Buffer expected = initial_memory_;
  std::copy_n(&host_.memory.bytes[kWritableStart], kWritableSize, &expected[kWritableStart]);
  EXPECT_TRUE(host_.memory.bytes == expected) << "a byte outside the writable region changed";
}

}  // namespace verbsd::fuzz
