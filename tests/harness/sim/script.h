#pragma once

#include <algorithm>
#include <vector>

#include <gmock/gmock.h>

#include "tests/harness/sim/host.h"

namespace verbsd::sim {

using testing::ElementsAre;
using testing::IsEmpty;
using verbs::Operation;
using wire::Opcode;

// A fixture of two hosts with one QP each, for tests of exact packet sequences. A is the requester.
template <ibv_qp_type Type>
class ScriptedTest : public testing::Test {
 protected:
  static constexpr uint32_t kMtu = 1024;
  static constexpr uint32_t kPsn = Connection{}.psn;

  // Posts a signalled WR on A whose buffer is at `offset` on both hosts.
  void Post(Operation operation, uint32_t length, uint64_t offset = 0, MemoryKey rkey = Host::kKey,
            unsigned flags = 0) {
    verbs::SendRequest request{.wr_id = next_id_++,
                               .operation = operation,
                               .flags = static_cast<uint8_t>(IBV_SEND_SIGNALED | flags),
                               .immediate_or_key = ToInteger(rkey)};
    request.remote = {.address = Memory::kBase + offset, .rkey = rkey, .compare_or_add = 1};
    a.Post(request, {Host::Sge(offset, length)});
  }

  void Run() { network.RunFor(5s); }

  // Drops the first `times` packets with this PSN that a host sends.
  void Lose(const Host& from, uint32_t psn, int times = 1) {
    network.lose = [source = from.address, psn, times](const Network::Record& sent) mutable {
      return sent.source == source && sent.packet.psn == psn && times-- > 0;
    };
  }

  std::vector<Network::Record> SentBy(const Host& host) const {
    std::vector<Network::Record> sent;
    std::ranges::copy_if(network.log, std::back_inserter(sent),
                         [&](auto& r) { return r.source == host.address; });
    return sent;
  }

  std::vector<Opcode> OpcodesFrom(const Host& host) const {
    std::vector<Opcode> opcodes;
    for (const Network::Record& sent : SentBy(host)) opcodes.push_back(sent.packet.opcode);
    return opcodes;
  }

  bool Copied(uint64_t offset, size_t length) const {
    return std::ranges::equal(host_a.memory.At(Memory::kBase + offset, length),
                              host_b.memory.At(Memory::kBase + offset, length));
  }

  // Sends a packet as if from `from`'s QP, with a payload of zeros.
  void Inject(Endpoint& from, const wire::Packet& packet, size_t payload_size = 0) {
    from.host.Send(from.qp->flow(), packet, payload_size, [](MutableBytes out) {
      std::ranges::fill(out, 0);
      return true;
    });
    network.RunFor(100us);
  }

  Network network{1};
  Host host_a{network, kAddressA};
  Host host_b{network, kAddressB};
  Endpoint& a = host_a.AddEndpoint(Type);
  Endpoint& b = host_b.AddEndpoint(Type);
  const Buffer initial_memory_b = host_b.memory.bytes;

 private:
  uint64_t next_id_ = 0;
};

// Extends a fixture so that each test starts with its QPs connected, with the default attributes.
template <typename Fixture>
class Connected : public Fixture {
  void SetUp() override { Connect(this->a, this->b); }
};

}  // namespace verbsd::sim
