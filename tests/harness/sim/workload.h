#pragma once

#include <algorithm>
#include <deque>
#include <stdexcept>

#include <gtest/gtest.h>

#include "tests/harness/sim/host.h"

// Random work requests (WRs) of every kind, with checks of their completions and data.
namespace verbsd::sim {

using verbs::Operation;
using Sges = std::vector<ibv_sge>;

// A host, and the expected final contents of its memory. Each WR gets its own buffers, with gaps
// between them, so one comparison finds both wrong data and stray writes.
struct CheckedHost {
  CheckedHost(Network& network, const wire::IpAddress& address)
      : host(network, address), expected(host.memory.bytes) {}

  ibv_sge Allocate(uint32_t length) {
    const uint64_t offset = (used + host.network.rng.Between(1, 40) + 7) / 8 * 8;
    used = offset + length;
    if (used > expected.size()) throw std::length_error("the workload has outgrown its memory");
    return Host::Sge(offset, length);
  }

  Sges AllocateList(uint32_t length) {
    Sges list;
    for (uint32_t more = host.network.rng.Between(0, 3); more > 0; --more) {
      list.push_back(Allocate(host.network.rng.Between(0, length)));
      length -= list.back().length;
    }
    list.push_back(Allocate(length));
    return list;
  }

  Buffer Expected(const Sges& list) const { return Gather(expected, list); }
  bool Matches(const Sges& list) const { return Gather(host.memory.bytes, list) == Expected(list); }

  void Expect(const Sges& list, Bytes data) {
    for (const ibv_sge& sge : list) {
      const size_t size = std::min<size_t>(sge.length, data.size());
      std::ranges::copy(data.first(size), expected.data() + (sge.addr - Memory::kBase));
      data = data.subspan(size);
    }
  }

  static Buffer Gather(const Buffer& memory, const Sges& list) {
    Buffer data;
    for (const ibv_sge& sge : list) {
      const Bytes part = Bytes(memory).subspan(sge.addr - Memory::kBase, sge.length);
      data.insert(data.end(), part.begin(), part.end());
    }
    return data;
  }

  Host host;
  Buffer expected;
  uint64_t used = 0;
};

// One direction of one connection: posts requests, and checks each completion as it happens.
class Workload {
 public:
  Workload(CheckedHost& local, Application& requester, CheckedHost& remote, Application& responder,
           uint32_t mtu, bool iwarp = false)
      : rng_(local.host.network.rng),
        local_(local),
        remote_(remote),
        requester_(requester),
        responder_(responder),
        mtu_(mtu),
        iwarp_(iwarp),
        counter_(remote.Allocate(8)) {
    requester.sent.on_push = [this](const ibv_wc& wc) { Check(wc, sends_); };
    responder.received.on_push = [this](const ibv_wc& wc) { Check(wc, receives_); };
  }

  // The probability that a message is long.
  double long_chance = 0.03;

  bool finished() const { return sends_.empty() && receives_.empty(); }

  void PostSome(uint32_t count) {
    while (count-- > 0) {
      const uint32_t choice = rng_.Between(0, 9);
      if (choice < 3) {
        Send();
      } else if (choice < 6) {
        Write(local_.AllocateList(Length()), 0);
      } else if (choice < 8) {
        Read();
      } else {
        Atomic();
      }
    }
    // This WR's completion proves that the unsignalled WRs before it have finished.
    Write({}, IBV_SEND_SIGNALED);
  }

 private:
  struct ExpectedCompletion {
    ibv_wc completion;
    const CheckedHost* side;
    Sges placed;  // These bytes must be in memory when the WR completes.
  };

  static void Check(const ibv_wc& actual, std::deque<ExpectedCompletion>& awaited) {
    ASSERT_EQ(actual.status, IBV_WC_SUCCESS);
    ASSERT_FALSE(awaited.empty()) << "one completion too many";
    const ExpectedCompletion next = awaited.front();
    awaited.pop_front();
    ASSERT_EQ(actual.wr_id, next.completion.wr_id) << "out of order";
    EXPECT_EQ(actual.opcode, next.completion.opcode);
    EXPECT_EQ(actual.byte_len, next.completion.byte_len);
    EXPECT_EQ(actual.wc_flags, next.completion.wc_flags);
    EXPECT_EQ(actual.imm_data, next.completion.imm_data);
    EXPECT_TRUE(next.side->Matches(next.placed))
        << "request " << actual.wr_id << " completed before its data";
  }

  bool has_room() const {
    return std::max(local_.used, remote_.used) <= local_.expected.size() / 2;
  }

  // Most lengths are near a packet boundary, and a few exceed what one READ request asks for.
  uint32_t Length() {
    if (!has_room()) return rng_.Between(0, 64);
    if (rng_.Chance(long_chance)) return rng_.Between(0, std::min(200 * mtu_, 150'000U));
    if (rng_.Chance(0.5)) return rng_.Between(0, 3 * mtu_);
    return std::max(rng_.Between(0, 3) * mtu_ + rng_.Between(0, 2), 1U) - 1;
  }

  verbs::SendRequest NewRequest(Operation operation, ibv_wc_opcode opcode, const CheckedHost& side,
                                const Sges& placed, uint32_t length, unsigned flags = 0) {
    if (rng_.Chance(0.7)) flags |= IBV_SEND_SIGNALED;
    const verbs::SendRequest request{.wr_id = ++next_id_,
                                     .operation = operation,
                                     .flags = static_cast<uint8_t>(flags),
                                     .immediate_or_key = static_cast<uint32_t>(rng_.Bits())};
    if (flags & IBV_SEND_SIGNALED) {
      // On iWARP, a completion says nothing of the peer's memory.
      sends_.push_back({{.wr_id = request.wr_id, .opcode = opcode, .byte_len = length},
                        &side,
                        iwarp_ && &side == &remote_ ? Sges{} : placed});
    }
    return request;
  }

  // Receives are often posted late, to provoke RNR NAKs.
  void PostReceive(const verbs::SendRequest& request, const Sges& buffer, const Sges& placed,
                   uint32_t length) {
    ibv_wc completion{.wr_id = request.wr_id,
                      .opcode = request.is_send() ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                      .byte_len = length};
    if (request.operation != Operation::kSend) {
      completion.wc_flags = IBV_WC_WITH_IMM;
      completion.imm_data = request.immediate_or_key;
    }
    receives_.push_back({completion, &remote_, placed});
    Network& network = local_.host.network;
    receive_time_ = std::max(receive_time_, network.now()) + (rng_.Chance(0.2) ? 300us : 0us);
    network.At(receive_time_,
               [this, id = request.wr_id, buffer] { responder_.PostReceive(id, buffer); });
  }

  void Send() {
    const uint32_t length = Length();
    const Sges from = local_.AllocateList(length);
    const Sges to = remote_.AllocateList(length + rng_.Between(0, 20));
    remote_.Expect(to, local_.Expected(from));
    const auto request =
        NewRequest(rng_.Chance(0.5) || iwarp_ ? Operation::kSend : Operation::kSendWithImmediate,
                   IBV_WC_SEND, remote_, to, length);
    PostReceive(request, to, to, length);
    if (length <= verbs::kMaxInlineData && rng_.Chance(0.5)) {
      return requester_.PostInline(request, local_.Expected(from));
    }
    requester_.Post(request, from);
  }

  void Write(const Sges& from, unsigned flags) {
    const Buffer data = local_.Expected(from);
    const ibv_sge to = last_written_ = remote_.Allocate(static_cast<uint32_t>(data.size()));
    remote_.Expect({to}, data);
    const bool immediate = rng_.Chance(0.3);
    auto request = NewRequest(immediate ? Operation::kWriteWithImmediate : Operation::kWrite,
                              IBV_WC_RDMA_WRITE, remote_, {to}, to.length, flags);
    request.remote = {to.addr, Host::kKey};
    if (immediate) PostReceive(request, {}, {to}, to.length);
    requester_.Post(request, from);
  }

  // A READ must see an earlier WRITE, and a later fenced WRITE must send what the READ fetched.
  void Read() {
    const bool read_back = has_room() && last_written_.lkey != 0 &&
                           last_written_.length < 32 * mtu_ && rng_.Chance(0.4);
    const ibv_sge from = read_back ? last_written_ : remote_.Allocate(Length());
    const Sges to = local_.AllocateList(from.length);
    local_.Expect(to, remote_.Expected({from}));
    auto request = NewRequest(Operation::kRead, IBV_WC_RDMA_READ, local_, to, from.length);
    request.remote = {from.addr, Host::kKey};
    requester_.Post(request, to);
    if (from.length < 4 * mtu_ && rng_.Chance(0.3)) Write(to, IBV_SEND_FENCE);
  }

  // All atomics use one word, so the next result exposes one that ran twice or out of order.
  void Atomic() {
    const Buffer before = remote_.Expected({counter_});
    Bytes word = before;
    const auto value = Take<uint64_t>(word);
    const Sges result{local_.Allocate(8)};
    local_.Expect(result, before);

    const bool add = rng_.Chance(0.6);
    auto request = NewRequest(add ? Operation::kFetchAdd : Operation::kCompareSwap,
                              add ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP, local_, result, 8);
    const uint64_t operand = rng_.Bits();
    const bool matches = rng_.Chance(0.7);
    request.remote = {.address = counter_.addr,
                      .rkey = Host::kKey,
                      .compare_or_add = add ? operand : value + (matches ? 0 : 1),
                      .swap = operand};
    if (add || matches) remote_.Expect({counter_}, AsBytes(add ? value + operand : operand));
    requester_.Post(request, result);
  }

  Rng& rng_;
  CheckedHost& local_;
  CheckedHost& remote_;
  Application& requester_;
  Application& responder_;
  uint32_t mtu_;
  bool iwarp_;
  ibv_sge counter_;
  ibv_sge last_written_{};
  uint64_t next_id_ = 0;
  Time receive_time_{};
  std::deque<ExpectedCompletion> sends_, receives_;
};

}  // namespace verbsd::sim
