#include "tests/harness/sim/host.h"

#include <cstdlib>

#include <gtest/gtest.h>

#include "protocol/roce/create_qp.h"
#include "protocol/wire/icrc.h"
#include "tests/harness/sim/refusal.h"

namespace verbsd::sim {

Memory::Memory(Rng& rng, size_t size) : bytes(size), rng_(rng) {
  for (MutableBytes rest = bytes; !rest.empty();) Put(rest, rng.Bits());
}

Bytes Memory::Read(const verbs::Location& from, size_t size) {
  EXPECT_FALSE(has_unflushed_writes()) << "a read passed a write";
  SetStalled(will_stall_);
  if (is_stalled() || from.address >= unmapped_from) return {};
  size = std::min<uint64_t>(size, unmapped_from - from.address);
  return At(from.address, rng_.Chance(0.1) ? rng_.Between(1, static_cast<uint32_t>(size)) : size);
}

void Memory::Write(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options) {
  ASSERT_TRUE(to.address >= kBase && to.address - kBase + data.size() <= bytes.size());
  pending_.push_back({to.address, {data.first.begin(), data.first.end()}, options.tag});
  for (const Bytes piece : data.rest) Append(pending_.back().data, piece);
}

verbs::FlushResult Memory::Flush() {
  for (const PendingWrite& write : std::exchange(pending_, {})) {
    if (write.address + write.data.size() > unmapped_from) return {write.tag};
    std::ranges::copy(write.data, &bytes[write.address - kBase]);
  }
  return {};
}

std::optional<uint64_t> Memory::Update(const verbs::Location& word,
                                       const verbs::AtomicOperation& operation) {
  EXPECT_FALSE(has_unflushed_writes()) << "an atomic passed a write";
  SetStalled(will_stall_);
  if (is_stalled() || word.address >= unmapped_from) return std::nullopt;
  Bytes in = At(word.address, sizeof(uint64_t));
  const auto before = Take<uint64_t>(in);
  MutableBytes out = MutableBytes(bytes).subspan(word.address - kBase);
  Put(out, operation.Apply(before));
  return before;
}

Application::Application(Host& on)
    : host(on), srq_{{host.memory, host.keys, Host::kPd}, receives, received} {}

verbs::QpParts Application::Parts(QpNumber number, ibv_qp_type type) {
  return {.number = number,
          .type = type,
          .signal_all = false,
          .shares_receive_queue = false,
          .domain = {host.memory, host.keys, Host::kPd},
          .receive_pd = Host::kPd,
          .send_queue = sends,
          .receive_queue = receives,
          .send_cq = sent,
          .receive_cq = received,
          .owner = *this,
          .counters = host.counters};
}

Endpoint::Endpoint(Host& on, QpNumber number, ibv_qp_type type)
    : Application(on), qp(roce::CreateQueuePair(Parts(number, type), on)) {}

void Application::Post(verbs::SendRequest request, std::vector<ibv_sge> sges) {
  for (const ibv_sge& sge : sges) request.length += sge.length;
  Sends::Slot& slot = sends.slots.emplace_back(Sends::Slot{request, std::move(sges)});
  slot.request.sges = slot.sges;
  Wake();
}

void Application::PostRdma(verbs::Operation operation, uint32_t length, uint8_t flags) {
  Post({.operation = operation, .flags = flags, .remote = {Memory::kBase, Host::kKey}},
       {Host::Sge(0, length)});
}

void Application::PostInline(verbs::SendRequest request, Bytes data) {
  request.length = static_cast<uint32_t>(data.size());
  Sends::Slot& slot =
      sends.slots.emplace_back(Sends::Slot{request, {}, {data.begin(), data.end()}});
  slot.request.inline_data = slot.inline_data;
  Wake();
}

void Application::PostReceive(uint64_t wr_id, const std::vector<ibv_sge>& sges) {
  verbs::ReceiveRequest request{.wr_id = wr_id, .sge_count = static_cast<uint32_t>(sges.size())};
  std::ranges::copy(sges, request.sge_storage.begin());
  receives.posted.push_back(request);
  if (queue_pair().state() == IBV_QPS_ERR) Wake();
}

void Endpoint::Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path) {
  EXPECT_EQ(RefusalOf([&] { qp->Modify(changes, mask, path); }), "");
}

void Application::Wake() {
  if (std::exchange(scheduled_, true)) return;
  host.Schedule(host.network.now() + 1us, [this] {
    scheduled_ = false;
    const uint32_t budget = host.network.rng.Between(1, 32);
    uint32_t used = 0;
    if (local_peer != nullptr && host.network.rng.Chance(direct_chance)) {
      used = queue_pair().TransferDirectly(local_peer->queue_pair(), budget);
      EXPECT_FALSE(local_peer->host.memory.has_unflushed_writes());
    }
    if (used + queue_pair().Transmit(host.network.now(), budget) >= budget) Wake();
    EXPECT_FALSE(host.memory.has_unflushed_writes()) << "a QP left writes for the next to flush";
    ArmTimer();
  });
}

void Application::ArmTimer() {
  if (queue_pair().deadline() >= timer_) return;
  timer_ = queue_pair().deadline();
  host.Schedule(timer_, [this] {
    if (host.network.now() < timer_) return;
    timer_ = kNever;
    queue_pair().OnTimer(host.network.now());
    ArmTimer();
  });
}

bool Application::Sends::Peek(verbs::SendRequest& out) {
  if (fetched == slots.size()) return false;
  out = slots[fetched].request;
  return true;
}

void Application::Sends::Release() {
  ASSERT_GT(fetched, 0) << "a slot was released twice";
  slots.pop_front();
  --fetched;
}

bool Application::Receives::Fetch(verbs::ReceiveRequest& out) {
  if (posted.empty()) return false;
  out = posted.front();
  posted.pop_front();
  return true;
}

bool Application::Completions::Push(const ibv_wc& completion, bool /*solicited*/) {
  push_back(completion);
  on_push(completion);
  return true;
}

Host::Host(Network& on, const wire::IpAddress& at, size_t memory_size)
    : network(on), address(at), memory(on.rng, memory_size) {
  AddRegion(kKey, Connection{}.access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND, 0,
            memory_size);
  network.Attach(address, [this](Buffer datagram) {
    if (rx_ring_.empty()) {
      Schedule(network.now() + Duration(network.rng.Between(0, 3000)), [this] { ReceiveBurst(); });
    }
    if (network.now() >= descheduled_until_ || rx_ring_.size() < 2 * window_capacity) {
      rx_ring_.push_back(std::move(datagram));
    }
  });
}

void Host::Schedule(Time time, const std::function<void()>& action) {
  network.At(time, [this, action] {
    if (network.now() < descheduled_until_) return Schedule(descheduled_until_, action);
    action();
  });
}

Endpoint& Host::AddEndpoint(ibv_qp_type type) {
  const auto number =
      static_cast<QpNumber>(size_t{address.bytes.back()} * 0x100 + endpoints_.size());
  return endpoints_.try_emplace(number, *this, number, type).first->second;
}

void Host::AddRegion(MemoryKey key, unsigned access, uint64_t offset, uint64_t length) {
  keys.AddRegion(key, {kPd, access, Memory::kBase + offset, length, {Memory::kBase + offset}});
}

roce::PacketWriter Host::Open(const wire::Flow& flow, roce::Peer* /*peer*/,
                              size_t /*max_payload*/) {
  tx_flow_ = flow;
  return {*this, flow, counters};
}

MutableBytes Host::Reserve(size_t size) {
  tx_buffer_.assign(tx_flow_.header_size() + size, 0xee);
  return MutableBytes(tx_buffer_).last(size);
}

void Host::Commit() {
  EXPECT_FALSE(memory.has_unflushed_writes()) << "a packet passed a write";
  wire::EmitDatagramHeaders(tx_flow_, tx_buffer_);
  wire::SealIcrc(tx_buffer_);
  network.Send(std::move(tx_buffer_));
}

void Host::MaybeExtendTrain(wire::Packet& packet, const wire::Datagram& first,
                            std::span<const Buffer> datagrams) {
  if (!packet.can_lead_train() || network.rng.Chance(0.2)) return;
  std::vector<Bytes> run;
  for (const Bytes next : datagrams) {
    if (next.size() != first.whole.size() ||
        !std::ranges::equal(next.first(first.headers.size()), first.headers))
      break;
    run.push_back(next.subspan(first.headers.size()));
  }
  const wire::Icrc icrc(first.headers);
  wire::ExtendTrain(packet, run, followers_, [&](Bytes payload) { return icrc.Verify(payload); });
  trains_received += packet.count() > 1;
}

void Host::ReceiveBurst() {
  Endpoint* receiver = nullptr;
  const auto end_batch = [&] {
    if (receiver == nullptr) return;
    receiver->qp->EndReceiveBatch();
    receiver->ArmTimer();
    EXPECT_FALSE(memory.has_unflushed_writes()) << "a QP left writes for the next to flush";
  };
  const std::vector<Buffer> burst = std::exchange(rx_ring_, {});
  for (std::span<const Buffer> left = burst; !left.empty();) {
    wire::Datagram datagram;
    wire::Packet packet;
    Drop drop = wire::ParseDatagram(left.front(), datagram);
    if (!drop) drop = wire::ParsePacket(datagram.payload, packet);
    if (!drop && !wire::Icrc(datagram.headers).Verify(datagram.payload)) {
      drop = PortCounter::kDropBadIcrc;
    }
    if (drop) {
      counters.Add(*drop);
    } else if (packet.destination_qp == wire::kGeneralServicesQp) {
      on_mad(datagram.flow, packet.payload);
    } else {
      Endpoint& endpoint = endpoints_.at(packet.destination_qp);
      if (receiver != &endpoint) end_batch();
      receiver = &endpoint;
      MaybeExtendTrain(packet, datagram, left);
      endpoint.qp->Receive(network.now(), datagram, packet);
    }
    left = left.subspan(packet.count());
  }
  end_batch();
}

void ConnectOneEnd(Endpoint& local, const Endpoint& remote, const Connection& connection) {
  const bool reliable = local.qp->is_reliable();
  ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT,
                         .path_mtu = connection.mtu,
                         .rq_psn = connection.psn,
                         .sq_psn = connection.psn,
                         .dest_qp_num = ToInteger(remote.qp->number()),
                         .qp_access_flags = connection.access,
                         .max_rd_atomic = connection.rd_atomic,
                         .max_dest_rd_atomic = connection.rd_atomic,
                         .min_rnr_timer = 8,
                         .port_num = 1,
                         .timeout = connection.timeout,
                         .retry_cnt = connection.retry_count,
                         .rnr_retry = connection.rnr_retry};
  local.Modify(attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  attributes.qp_state = IBV_QPS_RTR;
  local.Modify(attributes,
               IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                   (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
               local.host.FlowTo(remote.host));
  attributes.qp_state = IBV_QPS_RTS;
  local.Modify(attributes, IBV_QP_STATE | IBV_QP_SQ_PSN |
                               (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                               IBV_QP_MAX_QP_RD_ATOMIC
                                         : 0));
}

uint64_t ForEachSeed(uint64_t usual, const std::function<void(uint64_t)>& run) {
  uint64_t first = 1;
  uint64_t last = usual;
  if (const char* range = std::getenv("VERBSD_SIM_SEEDS")) {
    char* end = nullptr;
    first = last = std::strtoull(range, &end, 10);
    if (*end == '-') last = std::strtoull(end + 1, nullptr, 10);
  }
  uint64_t seed = first;
  for (; seed <= last; ++seed) {
    run(seed);
    if (testing::Test::HasFailure()) break;
  }
  EXPECT_GT(seed, last) << "repeat it with VERBSD_SIM_SEEDS=" << seed;
  return seed - first;
}

}  // namespace verbsd::sim
