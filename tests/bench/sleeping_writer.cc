// 64 KiB WRITEs between two programs that sleep on events, which perftest cannot do.
// Usage: bench-sleeping-writer serve|write ADDRESS. The writer prints Gbit/s.

#include <rdma/rdma_verbs.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "tests/bench/program.h"

namespace {

using verbsd::bench::Require;

constexpr size_t kSize = 65536;
constexpr int kBatch = 32;  // WRITEs per completion. Three batches are in flight.
constexpr int kBatches = 1000;

struct Target {
  uint64_t address;
  uint32_t rkey;
};

rdma_cm_id* NewEndpoint(const char* address, bool passive) {
  const rdma_addrinfo hints{.ai_flags = passive ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* found = nullptr;
  Require(rdma_getaddrinfo(address, "7471", &hints, &found) == 0, "rdma_getaddrinfo");
  ibv_qp_init_attr attributes{.cap = {4 * kBatch, 1, 1, 1}};
  rdma_cm_id* id = nullptr;
  Require(rdma_create_ep(&id, found, nullptr, &attributes) == 0, "rdma_create_ep");
  return id;
}

ibv_mr* NewRegion(const rdma_cm_id* id) {
  void* memory = std::aligned_alloc(4096, kSize);
  std::memset(memory, 1, kSize);
  ibv_mr* region =
      ibv_reg_mr(id->pd, memory, kSize, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  Require(region != nullptr, "ibv_reg_mr");
  return region;
}

// The server exits on the writer's final SEND, which follows all the data.
void Serve(const char* address) {
  rdma_cm_id* listener = NewEndpoint(address, true);
  rdma_cm_id* id = nullptr;
  Require(rdma_listen(listener, 1) == 0 && rdma_get_request(listener, &id) == 0, "listening");
  const ibv_mr* region = NewRegion(id);
  const Target target{reinterpret_cast<uint64_t>(region->addr), region->rkey};
  rdma_conn_param reply{.private_data = &target, .private_data_len = sizeof target};
  ibv_wc completion{};
  Require(rdma_post_recvv(id, nullptr, nullptr, 0) == 0 && rdma_accept(id, &reply) == 0 &&
              rdma_get_recv_comp(id, &completion) == 1 && completion.status == IBV_WC_SUCCESS,
          "serving");
}

void Write(const char* address) {
  rdma_cm_id* id = NewEndpoint(address, false);
  ibv_mr* region = NewRegion(id);
  Require(rdma_connect(id, nullptr) == 0, "rdma_connect");
  Target target{};
  std::memcpy(&target, id->event->param.conn.private_data, sizeof target);
  const auto await = [&] {
    ibv_wc completion{};
    Require(rdma_get_send_comp(id, &completion) == 1 && completion.status == IBV_WC_SUCCESS,
            "completing");
  };

  const auto start = std::chrono::steady_clock::now();
  for (int batch = 0; batch < kBatches + 2; ++batch) {
    for (int i = 1; batch < kBatches && i <= kBatch; ++i) {
      Require(
          rdma_post_write(id, nullptr, region->addr, kSize, region,
                          i == kBatch ? IBV_SEND_SIGNALED : 0, target.address, target.rkey) == 0,
          "rdma_post_write");
    }
    if (batch >= 2) await();
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  Require(rdma_post_sendv(id, nullptr, nullptr, 0, IBV_SEND_SIGNALED) == 0, "rdma_post_send");
  await();
  std::printf("%f\n", 8e-9 * kSize * kBatch * kBatches / taken.count());
}

}  // namespace

int main(int count, char** arguments) {
  Require(count == 3, "two arguments are needed");
  (std::string_view(arguments[1]) == "serve" ? Serve : Write)(arguments[2]);
}
