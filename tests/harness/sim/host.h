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

// Application memory that is as awkward as the interface allows: writes land only when flushed,
// and reads come back short.
class Memory final : public verbs::AddressSpace {
 public:
  static constexpr uint64_t kBase = 0x7f0000000000;

  Memory(Dice& dice, size_t size);

  Bytes Read(const verbs::Location& from, size_t size) override;
  void Write(const verbs::Location& to, Bytes data, uint32_t tag, bool ends_message) override;
  verbs::FlushResult Flush() override;
  std::optional<uint64_t> Update(const verbs::Location& word,
                                 const verbs::AtomicOperation& operation) override;

  bool has_unflushed_writes() const { return !pending_.empty(); }
  Bytes At(uint64_t address, size_t size) const {
    return Bytes(bytes).subspan(address - kBase, size);
  }

  Buffer bytes;
  uint64_t unmapped_from = UINT64_MAX;

 private:
  struct Pending {
    uint64_t address;
    Buffer data;
    uint32_t tag;
  };

  Dice& dice_;
  std::vector<Pending> pending_;
};

class Host;

// The queues of a QP of either transport, and all that it has told its application.
class Application : public verbs::QpOwner {
 public:
  explicit Application(Host& on) : host(on) {}

  virtual verbs::QueuePair& pair() = 0;

  void Post(verbs::SendRequest request, std::vector<ibv_sge> sges);
  void PostInline(verbs::SendRequest request, Bytes data);
  void PostReceive(uint64_t wr_id, const std::vector<ibv_sge>& sges);

  void Wake() override;
  void OnStateChange(ibv_qp_state /*state*/) override {}
  void OnEvent(ibv_event_type event) override { events.push_back(event); }
  void OnFailure(ibv_wc_status /*status*/, const char* why) override { failure = why; }
  void ArmTimer();

  struct Sends final : verbs::SendQueue {
    struct Slot {
      verbs::SendRequest request;
      std::vector<ibv_sge> sges;
      Buffer inline_data;
    };
    bool Fetch(verbs::SendRequest& out) override;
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

 protected:
  verbs::QpParts Parts(QpNumber number, ibv_qp_type type);

 private:
  bool scheduled_ = false;
  Time timer_ = kNever;
};

class Endpoint final : public Application {
 public:
  Endpoint(Host& on, QpNumber number, ibv_qp_type type);

  verbs::QueuePair& pair() override { return *qp; }
  // Expects the change to be allowed.
  void Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path = {});

  std::unique_ptr<roce::QueuePair> qp;
};

// Stands where a worker does: frames packets, takes them in bursts, and runs QPs and their timers.
class Host final : public roce::Port {
 public:
  static constexpr uint32_t kPd = 1;
  // One region with every right covers all of memory.
  static constexpr MemoryKey kKey{0x123456};
  // The same index with another tag, which names nothing.
  static constexpr MemoryKey kBadKey{0x123457};

  Host(Network& on, const wire::IpAddress& at, size_t memory_size = 1 << 20);

  Endpoint& AddEndpoint(ibv_qp_type type = IBV_QPT_RC);
  wire::Flow FlowTo(const Host& other) const {
    return {.source = address, .destination = other.address, .hop_limit = 64};
  }
  // Takes its worker off its core for a while. Packets then queue, as far as its ring has room.
  void Freeze(Duration duration) { frozen_until_ = network.now() + duration; }
  // Does something at that time, or as soon after as it is on its core.
  void Schedule(Time time, const std::function<void()>& action);
  static ibv_sge Sge(uint64_t offset, uint32_t length) {
    return {Memory::kBase + offset, length, ToInteger(kKey)};
  }

  std::shared_ptr<roce::PathWindow> WindowTo(const wire::IpAddress& host) override;
  roce::bulk::Pool* BulkPoolFor(const wire::IpAddress& /*host*/) override {
    return bulk_pool ? &*bulk_pool : nullptr;
  }
  bool uses_ecn() const override { return ecn; }
  uint32_t active_mtu() const override { return wire::kMaxMtu; }

  Network& network;
  wire::IpAddress address;
  Memory memory;
  verbs::KeyTable keys;
  ReportedCounters counters;
  uint32_t window_capacity = 384;
  bool ecn = true;
  // Without one, it is a standard peer.
  std::optional<roce::bulk::Pool> bulk_pool;
  // Takes the packets for QP 1.
  std::function<void(const wire::Flow&, Bytes)> on_mad;

 private:
  MutableBytes Reserve(const wire::Flow& flow, size_t size) override;
  void Commit(const wire::Flow& flow, QpNumber destination_qp) override;
  void ReceiveBurst();

  Time frozen_until_{};
  Buffer building_;
  std::vector<Buffer> arrived_;
  std::map<std::array<uint8_t, 16>, std::shared_ptr<roce::PathWindow>> windows_;
  std::map<QpNumber, Endpoint> endpoints_;
};

// The attributes of a connection that tests vary.
struct Connection {
  ibv_mtu mtu = IBV_MTU_1024;
  uint32_t psn = 100;
  uint8_t timeout = 14;
  uint8_t retry_count = 7;
  uint8_t rnr_retry = 7;
  uint8_t reads = 4;
  unsigned access = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                    verbs::kAccessFlushGlobal;
};

// Brings one end of an RC or UC connection to RTS.
void ConnectOneEnd(Endpoint& local, const Endpoint& remote, const Connection& connection);

inline void Connect(Endpoint& a, Endpoint& b, const Connection& connection = {}) {
  ConnectOneEnd(a, b, connection);
  ConnectOneEnd(b, a, connection);
}

inline constexpr wire::IpAddress kAddressA = wire::IpAddress::FromV4({192, 0, 2, 1});
inline constexpr wire::IpAddress kAddressB = wire::IpAddress::FromV4({192, 0, 2, 2});

// The seeds that a randomised test runs: `usual` of them, or VERBSD_SIM_SEEDS as FIRST-LAST.
std::vector<uint64_t> Seeds(uint64_t usual);

}  // namespace verbsd::sim
