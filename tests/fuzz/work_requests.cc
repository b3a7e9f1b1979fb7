#include <sys/stat.h>

#include <optional>
#include <set>

#include <gtest/gtest.h>

#include "protocol/verbs/work_request.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/fuzz/live_daemon.h"
#include "verbs_shim/abi/cm_events.h"
#include "verbs_shim/abi/payload_ring.h"

// Fuzzes the rings of two connected QPs of a real daemon. The input acts as the shim.
namespace verbsd::fuzz {
namespace {

// One writable memory region (MR) is behind the memory descriptor, and one in shared pages. Guard
// bytes follow each. The shared pages are registered at an address that the child has not mapped.
constexpr uint32_t kRegionOffset = 4100, kRegionSize = 32 << 10;
constexpr uint64_t kPagesAddress = 1 << 16;
constexpr uint8_t kUntouched = 0xa5;
constexpr uint32_t kEveryAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                  IBV_ACCESS_MW_BIND | verbs::kAccessFlushGlobal;

// A device context, with the keys that its work requests (WRs) can use.
class RingContext {
 public:
  struct Key {
    uint32_t key;
    uint64_t address;
  };

  RingContext(uint64_t device, const UniqueFd& pages)
      : opened_(client_.OpenDevice(device)), arena_(opened_.fds.at(0).get(), 16 << 20) {
    for (int i = 0; i < 2; ++i) Must(IB_USER_VERBS_CMD_ALLOC_PD, uint64_t{});
    const uint64_t start = LiveDaemon::MemoryAddress() + kRegionOffset;
    Register(start, kRegionSize, 0, kEveryAccess);
    Register(kPagesAddress, kRegionSize, 0, kEveryAccess, std::array{pages.get()});
    Register(start - 64, kRegionSize + 128, 0, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND);
    Register(start - 64, kRegionSize + 128, 1, kEveryAccess);
    Register(kPagesAddress, kRegionSize, 0, kEveryAccess);  // Every access to it faults.
    for (const uint8_t type : {IBV_MW_TYPE_1, IBV_MW_TYPE_2}) {
      const Answer made = Must(IB_USER_VERBS_CMD_ALLOC_MW, ib_uverbs_alloc_mw{0, 0, type});
      keys.push_back({made.As<ib_uverbs_alloc_mw_resp>().rkey, start});
    }
    channel_ = Must(IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, uint64_t{});
    struct stat status {};
    fstat(channel_.fds.at(0).get(), &status);
    channel_inode_ = status.st_ino;
  }

  Answer Try(uint32_t code, const auto& command, std::span<const int> fds = {}) {
    return client_.Call({.call = abi::Call::kUverbs, .argument = channel_inode_},
                        VerbsCommand(code, AsBytes(command)), fds);
  }
  Answer Must(uint32_t code, const auto& command, std::span<const int> fds = {}) {
    Answer answer = Try(code, command, fds);
    EXPECT_EQ(answer.reply.error, 0) << "command " << code;
    return answer;
  }
  void ChangePages(abi::Call call, uint32_t region, abi::PageRange pages) {
    client_.Call({.call = call, .argument = region}, AsBytes(pages));
  }

  abi::RingView RingOf(const Answer& answer, size_t which = 0) const {
    EXPECT_LE(answer.reply.arena_offset + answer.reply.arena_size, arena_.bytes().size());
    return {&arena_.bytes()[answer.reply.arena_offset], answer.reply.rings[which]};
  }
  abi::ContextArea& area() const {
    return *reinterpret_cast<abi::ContextArea*>(arena_.bytes().data());
  }
  abi::Doorbells& doorbells() const { return area().doorbells; }

  void RingDoorbell(uint32_t handle) const {
    doorbells().rung[handle / 64] |= uint64_t{1} << handle % 64;
    doorbells().summary[handle / 64 / 64] |= uint64_t{1} << handle / 64 % 64;
    eventfd_write(opened_.fds.at(1).get(), 1);
  }

  std::vector<Key> keys;  // The windows come last.

 private:
  void Register(uint64_t start, uint64_t length, uint32_t pd, uint32_t access,
                std::span<const int> pages = {}) {
    const ib_uverbs_reg_mr command{0, start, length, start, pd, access};
    keys.push_back(
        {Must(IB_USER_VERBS_CMD_REG_MR, command, pages).As<ib_uverbs_reg_mr_resp>().lkey, start});
  }

  Client client_;
  Answer opened_;
  Mapping arena_;
  Answer channel_;
  uint64_t channel_inode_ = 0;
};

struct RingEnd {
  RingContext* context = nullptr;
  uint32_t handle = 0;
  uint32_t number = 0;
  uint32_t cq = 0;
  std::optional<uint32_t> srq;
  abi::RingView sends, receives, completions;
  std::set<uint64_t> may_complete;  // Both sets hold WR ids.
  std::set<uint64_t> must_complete;
};

class RingsRun {
 public:
  explicit RingsRun(Input& input) : input_(input) {
    std::ranges::fill(LiveDaemon::Get().memory(), kUntouched);
    std::ranges::fill(pages_.bytes(), kUntouched);
    const uint64_t device = iwarp_ ? LiveDaemon::kIwarp : LiveDaemon::kRoce;
    // A second context is on the other worker.
    ends_[0].context = &contexts_[0].emplace(device, pages_file_);
    ends_[1].context =
        input_.Flag() ? &contexts_[1].emplace(device, pages_file_) : ends_[0].context;
    for (RingEnd& end : ends_) CreateQp(end);
    if (iwarp_) {
      ConnectByCm();
    } else {
      for (RingEnd& end : ends_) Connect(end);
    }
  }

  void Step() {
    const uint8_t choice = input_.Byte();
    RingEnd& end = ends_[choice >> 7];
    // clang-format off
    switch (choice % 8) {
      case 0: case 1: case 2: PostSend(end); break;
      case 3:                 PostReceive(end); break;
      case 4:                 return WaitForWorkers();
      case 5:                 return Poll(end);
      case 6:                 return Command(end);
      default:                CorruptRing(end); break;
    }
    // clang-format on
    if (!(choice & 0x40)) end.context->RingDoorbell(end.handle);
  }

  void Finish() {
    WaitForWorkers();
    for (RingEnd& end : ends_) {
      end.context->RingDoorbell(end.handle);
      end.context->Must(IB_USER_VERBS_CMD_MODIFY_QP,
                        TransitionTo(IBV_QPS_ERR, end.handle, type_, 0));
      // A QP that had already failed flushes later WRs asynchronously.
      const Time limit = Now() + std::chrono::seconds(10);
      for (Poll(end); rings_ok_ && !end.must_complete.empty() && Now() < limit; Poll(end)) {
        WaitForWorkers();
      }
      EXPECT_TRUE(!rings_ok_ || end.must_complete.empty()) << "a request never completed";
    }
    const MutableBytes memory = LiveDaemon::Get().memory();
    for (const Bytes outside :
         {memory.first(kRegionOffset), memory.subspan(kRegionOffset + kRegionSize),
          pages_.bytes().subspan(kRegionSize)}) {
      static const Buffer untouched(LiveDaemon::kMemorySize, kUntouched);
      EXPECT_EQ(std::memcmp(outside.data(), untouched.data(), outside.size()), 0)
          << "a byte outside the writable regions changed";
    }
  }

 private:
  static constexpr uint32_t kLargeCq = 255;

  RingEnd& Other(const RingEnd& end) { return ends_[&end == ends_.data()]; }

  void CreateQp(RingEnd& end) {
    RingContext& context = *end.context;
    const uint32_t entries = input_.Rarely() ? 1 : kLargeCq;
    rings_ok_ &= entries == kLargeCq;
    const Answer cq = context.Must(IB_USER_VERBS_CMD_CREATE_CQ, ib_uverbs_create_cq{0, 1, entries});
    end.cq = cq.As<uint32_t>();
    end.completions = context.RingOf(cq);
    const uint32_t depth = input_.OneOf({16, 1, 4}), sges = input_.OneOf({3, 1, 32});
    if (input_.Flag()) {
      const Answer srq =
          context.Must(IB_USER_VERBS_CMD_CREATE_SRQ, ib_uverbs_create_srq{0, 2, 0, depth, sges});
      end.srq = srq.As<uint32_t>();
      end.receives = context.RingOf(srq);
    }
    const Answer qp = context.Must(
        IB_USER_VERBS_CMD_CREATE_QP,
        ib_uverbs_create_qp{0, 3, 0, end.cq, end.cq, end.srq.value_or(0), depth, depth, sges, sges,
                            0, 0, static_cast<uint8_t>(type_), end.srq.has_value()});
    end.handle = qp.As<ib_uverbs_create_qp_resp>().qp_handle;
    end.number = qp.As<ib_uverbs_create_qp_resp>().qpn;
    end.sends = context.RingOf(qp);
    if (!end.srq) end.receives = context.RingOf(qp, 1);
  }

  // Between two transitions, a bad request from the other end or a corrupt ring can fail the QP.
  void Connect(RingEnd& end) {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
      const auto step = TransitionTo(state, end.handle, type_, Other(end).number);
      if (end.context->Try(IB_USER_VERBS_CMD_MODIFY_QP, step).ok()) continue;
      const Answer query =
          end.context->Must(IB_USER_VERBS_CMD_QUERY_QP, ib_uverbs_query_qp{0, end.handle});
      ASSERT_EQ(query.As<ib_uverbs_query_qp_resp>().qp_state, IBV_QPS_ERR);
      return;
    }
  }

  void ConnectByCm() {
    channel_opened_ = channel_.emplace().OpenCm(LiveDaemon::kIwarp);
    const auto call = [&](uint32_t code, const auto& command) {
      Answer answer = channel_->Call({.call = abi::Call::kUcma}, CmCommand(code, AsBytes(command)));
      EXPECT_EQ(answer.reply.error, 0) << "RDMA CM command " << code;
      return answer;
    };
    const auto await = [&](uint32_t type) {
      EXPECT_TRUE(ReadWithin(channel_opened_.fds.at(0), 20'000));
      const auto event = call(RDMA_USER_CM_CMD_GET_EVENT, uint64_t{}).As<rdma_ucm_event_resp>();
      EXPECT_EQ(event.event, type);
      return event.id;
    };
    const auto offer = [](const RingEnd& end) {
      return rdma_ucm_conn_param{
          .qp_num = end.number, .responder_resources = 2, .initiator_depth = 2, .valid = 1};
    };
    const rdma_ucm_create_id create{.uid = 1, .ps = RDMA_PS_TCP};
    const auto listener = call(RDMA_USER_CM_CMD_CREATE_ID, create).As<uint32_t>();
    const auto active = call(RDMA_USER_CM_CMD_CREATE_ID, create).As<uint32_t>();
    call(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, LoopbackAt(7000), listener});
    call(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{listener});
    call(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, LoopbackAt(7000), active});
    await(kAddressResolved);
    call(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{active});
    await(kRouteResolved);
    call(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{offer(ends_[0]), active});
    call(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{1, offer(ends_[1]), await(kConnectRequest)});
    for (int i = 0; i < 2; ++i) await(kEstablished);
  }

  ibv_sge ChooseSge(const RingEnd& end, uint32_t length) {
    const std::vector<RingContext::Key>& keys = end.context->keys;
    const auto [key, start] = keys[input_.Below(input_.Byte() < 0xc0 ? 2 : keys.size())];
    const uint64_t address = input_.OneOf({start + 4, start + kRegionSize - length, start});
    return {input_.Near(address), input_.Near(length), input_.Near(key)};
  }
  uint32_t ChooseLength() { return input_.OneOf({8U, 0U, 100U, 1024U, 5000U, kRegionSize - 4}); }

  // Posts an entry, and may mutate all of it but the WR id, which identifies its completion.
  void Publish(RingEnd& end, const abi::RingView& ring, Buffer entry, bool must_complete) {
    const uint32_t producer = ring.header().producer;
    const bool full = producer - ring.header().consumer >= ring.slots();
    if (rings_ok_ && (full || next_id_ == kLargeCq)) return;
    entry.resize(ring.stride());
    const bool damaged = input_.MaybeMutate(entry);
    MutableBytes front = entry;
    Put(front, next_id_);
    end.may_complete.insert(next_id_);
    if (must_complete && !damaged) end.must_complete.insert(next_id_);
    ++next_id_;
    std::ranges::copy(entry, ring.At<uint8_t>(producer));
    ring.header().producer = producer + 1;
  }

  void PostSend(RingEnd& end) {
    const uint32_t length = ChooseLength();
    const ibv_sge remote = ChooseSge(Other(end), length);
    const auto window = [&](const RingEnd& of) {
      return of.context->keys.rbegin()[input_.Flag()].key;
    };
    abi::SendEntry entry{.opcode = static_cast<uint8_t>(input_.Near(input_.Below(16))),
                         .flags = static_cast<uint8_t>(input_.Byte() ^ IBV_SEND_SIGNALED),
                         .count = input_.Near<uint16_t>(1)};
    entry.immediate_or_key = window(entry.opcode == IBV_WR_LOCAL_INV ? end : Other(end));
    if (type_ == IBV_QPT_UD) {
      entry.datagram = {abi::AddressVector::From(TransitionTo(IBV_QPS_RTR, 0, type_, 0).dest),
                        input_.Near(Other(end).number), input_.Near(kLiveQkey)};
    } else if (entry.opcode == IBV_WR_BIND_MW) {
      const ibv_sge target = ChooseSge(end, length);
      const uint32_t key = window(end);
      entry.bind = {key,         input_.Near(key), target.lkey, kEveryAccess ^ input_.Byte(),
                    target.addr, target.length};
    } else {
      entry.remote = {remote.addr, remote.lkey, 1, 0, remote.length};
    }
    Buffer bytes;
    Append(bytes, AsBytes(entry));
    for (uint32_t i = 0; i < std::min<uint32_t>(entry.count, 32); ++i) {
      Append(bytes, AsBytes(ChooseSge(end, length / entry.count)));
    }
    Publish(end, end.sends, std::move(bytes), (entry.flags & IBV_SEND_SIGNALED) != 0);
  }

  void PostReceive(RingEnd& end) {
    const abi::ReceiveEntry entry{.count = input_.Near(1U)};
    Buffer bytes;
    Append(bytes, AsBytes(entry));
    for (uint32_t i = 0; i < std::min(entry.count, 32U); ++i) {
      Append(bytes, AsBytes(ChooseSge(end, kRegionSize - 4 - ChooseLength())));
    }
    Publish(end, end.receives, std::move(bytes), !end.srq);
  }

  // Modifying a QP runs its posted WRs, and each command waits for the worker's burst to end.
  void WaitForWorkers() {
    for (int round = 0; round < 2; ++round) {
      for (const RingEnd& end : ends_) {
        end.context->Try(IB_USER_VERBS_CMD_MODIFY_QP, ib_uverbs_modify_qp{.qp_handle = end.handle});
      }
    }
  }

  void Poll(RingEnd& end) {
    abi::RingHeader& header = end.completions.header();
    const uint32_t producer = header.producer;
    for (uint32_t at = header.consumer; rings_ok_ && at != producer; ++at) {
      const ibv_wc completion = *end.completions.At<abi::CompletionEntry>(at);
      EXPECT_EQ(completion.qp_num, end.number);
      EXPECT_EQ(end.may_complete.erase(completion.wr_id), 1) << "a request completed twice";
      end.must_complete.erase(completion.wr_id);
    }
    header.consumer = producer;
    header.notify = input_.Below(4);
  }

  // Sends a command that changes something on which a ring or a WR in progress depends.
  void Command(RingEnd& end) {
    RingContext& context = *end.context;
    const uint32_t choice = input_.Below(8);
    if (choice == 0) {
      const auto state =
          input_.OneOf<uint8_t>({IBV_QPS_SQD, IBV_QPS_RTS, IBV_QPS_ERR, IBV_QPS_SQE});
      context.Try(IB_USER_VERBS_CMD_MODIFY_QP,
                  ib_uverbs_modify_qp{
                      .qp_handle = end.handle, .attr_mask = IBV_QP_STATE, .qp_state = state});
    } else if (choice == 1) {
      context.Must(IB_USER_VERBS_CMD_MODIFY_QP, TransitionTo(IBV_QPS_RESET, end.handle, type_, 0));
      end.must_complete.clear();
      if (!iwarp_) Connect(end);
    } else if (choice == 2) {
      context.Try(IB_USER_VERBS_CMD_DEREG_MR, uint64_t{input_.Below(2)});
    } else if (choice == 3) {
      context.Try(IB_USER_VERBS_CMD_DEALLOC_MW, uint64_t{input_.Below(2)});
    } else if (choice == 4) {
      const abi::Call call = input_.OneOf({abi::Call::kUnsharePages, abi::Call::kRevokePages});
      const uint32_t region = input_.Below(2);
      const uint64_t page = LiveDaemon::MemoryAddress() + uint64_t{4096} * input_.Below(8);
      context.ChangePages(call, region, {page, page + 4096});
    } else if (choice == 5) {
      const uint32_t entries = rings_ok_ ? kLargeCq : 1 + input_.Below(kLargeCq);
      const Answer answer =
          context.Try(IB_USER_VERBS_CMD_RESIZE_CQ, ib_uverbs_resize_cq{0, end.cq, entries});
      if (answer.ok()) end.completions = context.RingOf(answer);
    } else if (choice == 6) {
      context.Try(IB_USER_VERBS_EX_CMD_MODIFY_CQ | IB_USER_VERBS_CMD_FLAG_EXTENDED,
                  ib_uverbs_ex_modify_cq{end.cq, 1, {input_.Byte(), input_.Byte()}});
    } else if (end.srq) {
      const ib_uverbs_modify_srq change{*end.srq, input_.Below(4), input_.Below(32),
                                        input_.Below(4)};
      const Answer answer = context.Try(IB_USER_VERBS_CMD_MODIFY_SRQ, change);
      if (answer.reply.arena_size != 0) end.receives = context.RingOf(answer);
    }
  }

  // After this an entry may be consumed twice, so only the guard bytes are checked.
  void CorruptRing(RingEnd& end) {
    rings_ok_ = false;
    const abi::RingView ring = input_.OneOf({end.sends, end.receives, end.completions});
    abi::RingHeader& header = ring.header();
    const uint32_t choice = input_.Below(6);
    if (choice < 4) {
      auto& word =
          *std::array{&header.producer, &header.consumer, &header.notify, &header.qp_state}[choice];
      word = input_.Near(word + input_.Byte() - 16);
    } else if (choice == 4) {
      const MutableBytes slot(ring.At<uint8_t>(input_.Byte()), ring.stride());
      input_.Fill(slot.subspan(input_.Below(slot.size() - 3), 4));
    } else {
      end.context->doorbells().worker = input_.Byte();
      end.context->doorbells().program_cpu = static_cast<int32_t>(input_.Below(4)) - 1;
      end.context->doorbells().waits_after = input_.Byte();
      abi::PayloadRing& payloads = end.context->area().payloads;
      payloads.consumer = payloads.producer + input_.Byte() - 16;
      abi::PayloadRing::Entry& entry = payloads.entries[input_.Below(8)];
      entry.offset = input_.Any<uint32_t>();
      // An entry's address is the program's own to choose, so only a null one leaves the checks
      // valid.
      entry.address = 0;
      entry.size = input_.Any<uint32_t>();
      end.context->RingDoorbell(input_.Below(abi::Doorbells::kQps));
    }
  }

  Input& input_;
  const bool iwarp_ = input_.Below(4) == 3;
  const ibv_qp_type type_ =
      iwarp_ ? IBV_QPT_RC : input_.OneOf({IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD});
  const UniqueFd pages_file_ = MakePages(kRegionSize + 4096);
  const Mapping pages_{pages_file_.get(), kRegionSize + 4096};
  std::array<std::optional<RingContext>, 2> contexts_;
  std::optional<Client> channel_;
  Answer channel_opened_;
  std::array<RingEnd, 2> ends_;
  uint64_t next_id_ = 1;
  bool rings_ok_ = true;  // The rings have been used as the shim would, and no CQ can overflow.
};

}  // namespace

void FuzzWorkRequests(Input& input) {
  {
    RingsRun run(input);
    while (input.NextStep()) run.Step();
    run.Finish();
  }
  LiveDaemon::CheckNothingIsLeft();
}

}  // namespace verbsd::fuzz
