#include <arpa/inet.h>

#include <chrono>
#include <fstream>

#include "tests/harness/api/fixture.h"

// Measures the cost per object of $COUNT objects: the time to create and destroy one, and its
// memory in the daemon whose pid is $DAEMON.
namespace verbsd::api {
namespace {

class Growth : public Verbs {
 protected:
  template <typename Object>
  static void Measure(const std::function<Object()>& make,
                      const std::function<void(Object)>& destroy) {
    std::vector<Object> objects(std::stoul(std::getenv("COUNT")));
    const auto each = [&](double total) {
      return std::to_string(total / static_cast<double>(objects.size()));
    };
    const double idle = DaemonKib();
    const auto start = std::chrono::steady_clock::now();
    std::ranges::generate(objects, make);
    RecordProperty("KiB", each(DaemonKib() - idle));
    std::ranges::for_each(objects, destroy);
    const std::chrono::duration<double, std::micro> taken =
        std::chrono::steady_clock::now() - start;
    RecordProperty("us", each(taken.count()));
  }

  static rdma_cm_id* Next(rdma_event_channel* channel, rdma_cm_event_type type) {
    rdma_cm_event* event = nullptr;
    if (rdma_get_cm_event(channel, &event) != 0 || event->event != type) {
      throw std::runtime_error(std::string("no ") + rdma_event_str(type));
    }
    rdma_cm_id* id = event->id;
    rdma_ack_cm_event(event);
    return id;
  }

 private:
  static double DaemonKib() {
    std::ifstream status(std::string("/proc/") + std::getenv("DAEMON") + "/status");
    for (std::string word; status >> word && word != "RssAnon:";) continue;
    double kib = 0;
    status >> kib;
    return kib;
  }
};

TEST_F(Growth, Regions) {
  const std::span<uint8_t> memory = Map(kPage);
  Measure<ibv_mr*>([&] { return ibv_reg_mr(pd, memory.data(), memory.size(), kEveryAccess); },
                   [](ibv_mr* mr) { ASSERT_EQ(ibv_dereg_mr(mr), 0); });
}

// A QP with an SRQ raises an event when it fails. Nobody reads these, or those of the next case.
TEST_F(Growth, FailedQps) {
  ibv_srq_init_attr shape{.attr = {.max_wr = 1, .max_sge = 1}};
  const Options options{.cq = ibv_create_cq(context, 16, nullptr, nullptr, 0),
                        .srq = ibv_create_srq(pd, &shape),
                        .depth = 1};
  Measure<ibv_qp*>(
      [&] {
        const Endpoint end = NewEndpoint(options);
        EXPECT_EQ(MoveTo(end, IBV_QPS_ERR), 0);
        return end.qp;
      },
      [](ibv_qp* qp) { ASSERT_EQ(ibv_destroy_qp(qp), 0); });
}

TEST_F(Growth, ResolvedIds) {
  rdma_event_channel* channel = rdma_create_event_channel();
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  Measure<rdma_cm_id*>(
      [&] {
        rdma_cm_id* id = nullptr;
        rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP);
        EXPECT_EQ(rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&loopback), 1000), 0);
        return id;
      },
      [](rdma_cm_id* id) { ASSERT_EQ(rdma_destroy_id(id), 0); });
}

// Both ends are on this host.
TEST_F(Growth, Connections) {
  rdma_event_channel* channel = rdma_create_event_channel();
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  rdma_cm_id* listener = nullptr;
  rdma_create_id(channel, &listener, nullptr, RDMA_PS_TCP);
  ASSERT_EQ(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&loopback)), 0);
  ASSERT_EQ(rdma_listen(listener, 1), 0);

  ibv_cq* cq = nullptr;
  const auto with_qp = [&](rdma_cm_id* id) {
    if (cq == nullptr) cq = ibv_create_cq(id->verbs, 16, nullptr, nullptr, 0);
    ibv_qp_init_attr shape{
        .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC};
    EXPECT_EQ(rdma_create_qp(id, nullptr, &shape), 0);
    return id;
  };
  using Ends = std::array<rdma_cm_id*, 2>;
  Measure<Ends>(
      [&] {
        Ends ends{};
        rdma_create_id(channel, ends.data(), nullptr, RDMA_PS_TCP);
        rdma_resolve_addr(ends[0], nullptr, rdma_get_local_addr(listener), 1000);
        rdma_resolve_route(Next(channel, RDMA_CM_EVENT_ADDR_RESOLVED), 1000);
        rdma_connect(with_qp(Next(channel, RDMA_CM_EVENT_ROUTE_RESOLVED)), nullptr);
        ends[1] = with_qp(Next(channel, RDMA_CM_EVENT_CONNECT_REQUEST));
        rdma_accept(ends[1], nullptr);
        for (size_t i = 0; i < ends.size(); ++i) Next(channel, RDMA_CM_EVENT_ESTABLISHED);
        return ends;
      },
      [](Ends ends) {
        for (rdma_cm_id* id : ends) {
          rdma_destroy_qp(id);
          rdma_destroy_id(id);
        }
      });
}

}  // namespace
}  // namespace verbsd::api
