#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/pool.h"
#include "tests/harness/sim/counters.h"
#include "tests/harness/sim/network.h"

namespace verbsd::sim {

using wire::MemoryKey;
using wire::Psn;
using wire::QpNumber;

// Application memory with the weakest behaviour that AddressSpace allows: writes take effect only
// when flushed, and reads may be short.
class Memory final : public verbs::AddressSpace {
 public:
  static constexpr uint64_t kBase = 0x7f0000000000;

  Memory(Rng& rng, size_t size);

  Bytes Read(const verbs::Location& from, size_t size) override;
  void Write(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options) override;
  verbs::FlushResult Flush() override;
  std::optional<uint64_t> Update(const verbs::Location& word,
                                 const verbs::AtomicOperation& operation) override;

  bool has_unflushed_writes() const { return !pending_.empty(); }
  Bytes At(uint64_t address, size_t size) const {
    return Bytes(bytes).subspan(address - kBase, size);
  }

  // The next read or atomic stalls until EndStall. The host does not hold packets back meanwhile.
  void StallNextLoad() { will_stall_ = true; }
  void EndStall() { SetStalled(will_stall_ = false); }

  Buffer bytes;
  uint64_t unmapped_from = UINT64_MAX;

 private:
  struct PendingWrite {
    uint64_t address;
    Buffer data;
    uint32_t tag;
  };

  Rng& rng_;
  std::vector<PendingWrite> pending_;
  bool will_stall_ = false;
};

class Host;

// The application side of a QP of either transport: its queues, completions and events.
class Application : public verbs::QpOwner {
 public:
  explicit Application(Host& on);

  virtual verbs::QueuePair& queue_pair() = 0;

  void Post(verbs::SendRequest request, std::vector<ibv_sge> sges);
  // Posts a WR whose local and remote buffers are both at the start of memory.
  void PostRdma(verbs::Operation operation, uint32_t length, uint8_t flags = 0);
  void PostInline(verbs::SendRequest request, Bytes data);
  void PostReceive(uint64_t wr_id, const std::vector<ibv_sge>& sges);

  void Wake() override;
  void OnStateChange(ibv_qp_state /*state*/) override {}
  void OnEvent(ibv_event_type event) override { events.push_back(event); }
  void OnFailure(ibv_wc_status /*status*/, const verbs::Explanation& explanation) override {
    failure = explanation.why;
  }
  // An XRC domain has the SRQs 0 and 1, both of which are `receives`.
  const verbs::XrcSrq* SelectSrq(uint32_t number) override { return number < 2 ? &srq_ : nullptr; }
  void ArmTimer();

  struct Sends final : verbs::SendQueue {
    struct Slot {
      verbs::SendRequest request;
      std::vector<ibv_sge> sges;
      Buffer inline_data;
    };
    bool Peek(verbs::SendRequest& out) override;
    void Pop() override { ++fetched; }
    void Release() override;
    void Discard() override { *this = {}; }
    uint32_t depth() const override { return 64; }

    std::deque<Slot> slots;
    size_t fetched = 0;
  };

  struct Receives final : verbs::ReceiveQueue {
    bool Fetch(verbs::ReceiveRequest& out) override;
    void Discard() override { posted.clear(); }

    std::deque<verbs::ReceiveRequest> posted;
  };

  struct Completions final : verbs::CompletionQueue, std::vector<ibv_wc> {
    bool Push(const ibv_wc& completion, bool solicited) override;

    std::function<void(const ibv_wc&)> on_push = [](const ibv_wc&) {};
  };

  Host& host;
  Sends sends;
  Receives receives;
  Completions sent, received;
  std::vector<ibv_event_type> events;
  std::string failure;
  // With a peer here, each turn has this chance of starting with direct transfers.
  Application* local_peer = nullptr;
  double direct_chance = 1;

 protected:
  verbs::QpParts Parts(QpNumber number, ibv_qp_type type);

 private:
  verbs::XrcSrq srq_;
  bool scheduled_ = false;
  Time timer_ = kNever;
};

class Endpoint final : public Application {
 public:
  Endpoint(Host& on, QpNumber number, ibv_qp_type type);

  verbs::QueuePair& queue_pair() override { return *qp; }
  // Fails the test if the QP refuses the change.
  void Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path = {});
  void MoveTo(ibv_qp_state state) { Modify({.qp_state = state}, IBV_QP_STATE); }

  std::unique_ptr<roce::QueuePair> qp;
};

// A simulated worker. It frames packets, receives them in bursts, and runs QPs and their timers.
class Host final : public roce::Port, private roce::PacketSink {
 public:
  static constexpr uint32_t kPd = 1;
  // The key of a memory region (MR) that covers all of memory with every access right.
  static constexpr MemoryKey kKey{0x123456};
  // An invalid key: it has the index of kKey but another tag.
  static constexpr MemoryKey kBadKey{0x123457};

  Host(Network& on, const wire::IpAddress& at, size_t memory_size = 1 << 20);

  Endpoint& AddEndpoint(ibv_qp_type type = IBV_QPT_RC);
  void AddRegion(MemoryKey key, unsigned access, uint64_t offset, uint64_t length);
  wire::Flow FlowTo(const Host& other) const {
    return {.source = address, .destination = other.address, .hop_limit = 64};
  }
  // Stops the worker for a while, as preemption would. Packets queue until its ring is full.
  void Deschedule(Duration duration) { descheduled_until_ = network.now() + duration; }
  // Runs `action` at `time`, or as soon afterwards as the worker runs again.
  void Schedule(Time time, const std::function<void()>& action);
  static ibv_sge Sge(uint64_t offset, uint32_t length) {
    return {Memory::kBase + offset, length, ToInteger(kKey)};
  }

  roce::PacketWriter Open(const wire::Flow& flow, roce::Peer* peer, size_t max_payload) override;
  std::shared_ptr<roce::Peer> PeerAt(const wire::IpAddress& host) override {
    return peers_.At(host, window_capacity);
  }
  uint32_t queue_capacity() const override { return window_capacity; }
  roce::bulk::Pool* BulkPoolFor(const wire::IpAddress& /*host*/) override {
    return bulk_pool ? &*bulk_pool : nullptr;
  }
  bool uses_ecn() const override { return ecn; }
  bool prefers_equal_sizes() const override { return equal_sizes; }
  uint32_t active_mtu() const override { return wire::kMaxMtu; }

  Network& network;
  wire::IpAddress address;
  Memory memory;
  verbs::KeyTable keys;
  ReportedCounters counters;
  uint32_t window_capacity = 384;
  bool ecn = true;
  bool equal_sizes = false;
  uint64_t trains_received = 0;
  // A host without a pool is a standard peer, with no bulk leg.
  std::optional<roce::bulk::Pool> bulk_pool;
  // Receives the MADs that arrive for QP 1.
  std::function<void(const wire::Flow&, Bytes)> on_mad;

 private:
  MutableBytes Reserve(size_t size) override;
  void Commit() override;
  void ReceiveBurst();
  void MaybeExtendTrain(wire::Packet& packet, const wire::Datagram& first,
                        std::span<const Buffer> datagrams);

  Time descheduled_until_{};
  wire::Flow tx_flow_;
  Buffer tx_buffer_;
  std::vector<Buffer> rx_ring_;
  std::array<Bytes, 64> followers_;
  roce::PeerTable peers_{1};
  std::map<QpNumber, Endpoint> endpoints_;
};

// The attributes of a connection that tests vary.
struct Connection {
  ibv_mtu mtu = IBV_MTU_1024;
  uint32_t psn = 100;
  uint8_t timeout = 14;
  uint8_t retry_count = 7;
  uint8_t rnr_retry = 7;
  uint8_t rd_atomic = 4;
  unsigned access = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                    verbs::kAccessFlushGlobal;
};

// Brings one end of an RC or UC connection to RTS.
void ConnectOneEnd(Endpoint& local, const Endpoint& remote, const Connection& connection);

inline void Connect(Endpoint& a, Endpoint& b, const Connection& connection = {}) {
  ConnectOneEnd(a, b, connection);
  ConnectOneEnd(b, a, connection);
}

inline std::vector<ibv_wc_status> Statuses(const std::vector<ibv_wc>& completions) {
  std::vector<ibv_wc_status> statuses(completions.size());
  std::ranges::transform(completions, statuses.begin(), &ibv_wc::status);
  return statuses;
}

// Calls `run` with the seeds from 1 to `usual`, or with those in VERBSD_SIM_SEEDS (FIRST-LAST),
// until the test fails. Returns how many seeds passed.
uint64_t ForEachSeed(uint64_t usual, const std::function<void(uint64_t)>& run);

}  // namespace verbsd::sim
