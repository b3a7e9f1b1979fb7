// Moves data that both ends check, over one RDMA CM connection on either transport.
//
//   checked-traffic serve ADDRESS PORT
//   checked-traffic call ADDRESS PORT ROUNDS   a round is a WRITE, a SEND each way and a READ
//   checked-traffic flood ADDRESS PORT         WRITEs and READs, for as long as it can
//
// SIGTERM makes the client's next round its last. On either end, SIGUSR1 execs another program, and
// SIGUSR2 unmaps the memory region and then sleeps.
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace {

enum Status { kConnectionLost = 3, kWrongByte = 4 };

constexpr size_t kSize = 256 << 10;
constexpr size_t kGuard = 4096;

struct Keys {
  uint64_t address;
  uint32_t rkey;
};

// Describes the bytes that its sender has just written. A size of 0 ends the run.
struct Extent {
  uint64_t seed;
  uint32_t offset, size;
};

struct Memory {
  std::array<uint8_t, kGuard> before;
  struct {
    std::array<uint8_t, kSize> data;
    Extent sent, received;
  } region;
  std::array<uint8_t, kGuard> after;
};

Memory* memory;
volatile std::sig_atomic_t last_round;

void Check(bool ok, const char* what, Status status = kConnectionLost) {
  if (ok) return;
  std::printf("failed: %s\n", what);
  std::exit(status);
}

void Fill(std::span<uint8_t> bytes, const Extent& extent) {
  uint64_t state = extent.seed;
  for (uint8_t& byte : bytes.subspan(extent.offset, extent.size)) {
    state = state * 6364136223846793005 + 1;
    byte = static_cast<uint8_t>(state >> 56);
  }
}

class Endpoint {
 public:
  explicit Endpoint(rdma_cm_id* id)
      : id_(id),
        mr_(ibv_reg_mr(id->pd, &memory->region, sizeof memory->region,
                       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)) {
    Check(mr_ != nullptr, "ibv_reg_mr");
    PostReceive();
  }

  void Serve() {
    const Keys keys{reinterpret_cast<uint64_t>(memory->region.data.data()), mr_->rkey};
    rdma_conn_param parameters = ConnectionParameters(&keys, sizeof keys);
    Check(rdma_accept(id_, &parameters) == 0, "rdma_accept");
    for (Extent extent = Receive(); extent.size != 0; extent = Receive()) {
      Expect(extent);
      extent.seed = ~extent.seed;
      Write(extent);
      for (ibv_wc sent{}; ibv_poll_cq(id_->send_cq, 1, &sent) == 1;) continue;
      Send(extent);
    }
    rdma_cm_event* disconnected = nullptr;
    rdma_get_cm_event(id_->channel, &disconnected);
  }

  void Connect() {
    rdma_conn_param parameters = ConnectionParameters(nullptr, 0);
    Check(rdma_connect(id_, &parameters) == 0, "rdma_connect");
    std::memcpy(&peer_keys_, id_->event->param.conn.private_data, sizeof peer_keys_);
  }

  void Call(uint64_t rounds) {
    std::mt19937_64 random(rounds);
    for (uint64_t round = 0; round < rounds; ++round) {
      if (last_round != 0) rounds = round + 1;
      const size_t size = 1 + random() % (kSize >> random() % 12);
      const Extent extent{random(), static_cast<uint32_t>(random() % (kSize - size + 1)),
                          static_cast<uint32_t>(size)};
      Write(extent);
      Transfer(rdma_post_write, extent);
      Send(extent);
      for (int request = 0; request < 2; ++request) AwaitSend();
      const Extent answer = Receive();
      Check(answer.seed == ~extent.seed, "the answer", kWrongByte);
      Transfer(rdma_post_read, extent);
      AwaitSend();
      Expect(answer);
      if (round == 0) std::puts("under way");
    }
    Send({});
    AwaitSend();
  }

  [[noreturn]] void Flood() {
    for (uint64_t posted = 0;; ++posted) {
      if (posted >= kDepth) AwaitSend();
      if (posted == kDepth) std::puts("under way");
      Transfer(posted % 2 == 0 ? rdma_post_write : rdma_post_read, {.size = kSize});
    }
  }

  static constexpr uint8_t kDepth = 8;

 private:
  static rdma_conn_param ConnectionParameters(const void* data, uint8_t size) {
    return {data, size, kDepth, kDepth, 0, 7, 7};
  }

  void Write(const Extent& extent) {
    Fill(memory->region.data, extent);
    Fill(expected_, extent);
  }

  void Expect(const Extent& extent) {
    Check(extent.offset <= kSize && extent.size <= kSize - extent.offset, "an extent", kWrongByte);
    Fill(expected_, extent);
    Check(std::ranges::equal(std::span(memory->region.data), std::span(expected_)), "the data",
          kWrongByte);
    Check(memory->before == decltype(memory->before){} && memory->after == memory->before,
          "the bytes around the region", kWrongByte);
  }

  void Transfer(decltype(rdma_post_read)* post, const Extent& extent) {
    Check(post(id_, nullptr, &memory->region.data[extent.offset], extent.size, mr_, 0,
               peer_keys_.address + extent.offset, peer_keys_.rkey) == 0,
          "posting");
  }

  void Send(const Extent& extent) {
    memory->region.sent = extent;
    Check(rdma_post_send(id_, nullptr, &memory->region.sent, sizeof extent, mr_, 0) == 0,
          "posting");
  }

  void PostReceive() {
    Check(rdma_post_recv(id_, nullptr, &memory->region.received, sizeof(Extent), mr_) == 0,
          "posting");
  }

  Extent Receive() {
    Await(id_->recv_cq);
    const Extent extent = memory->region.received;
    PostReceive();
    return extent;
  }

  void AwaitSend() { Await(id_->send_cq); }

  void Await(ibv_cq* cq) {
    std::array<pollfd, 2> fds{{{cq->channel->fd, POLLIN}, {id_->channel->fd, POLLIN}}};
    for (ibv_wc completion{};;) {
      ibv_req_notify_cq(cq, 0);
      if (const int count = ibv_poll_cq(cq, 1, &completion)) {
        Check(count == 1, "ibv_poll_cq");
        return Check(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
      }
      Check(fds[1].revents == 0, "the peer has disconnected");
      if (poll(fds.data(), fds.size(), -1) <= 0 || fds[0].revents == 0) continue;
      void* unused = nullptr;
      Check(ibv_get_cq_event(cq->channel, &cq, &unused) == 0, "ibv_get_cq_event");
    }
  }

  rdma_cm_id* id_;
  ibv_mr* mr_;
  Keys peer_keys_{};
  std::vector<uint8_t> expected_ = std::vector<uint8_t>(kSize);
};

void CatchSignals(bool is_client) {
  if (is_client) (void)std::signal(SIGTERM, [](int) { last_round = 1; });
  (void)std::signal(SIGUSR1, [](int) { execl("/bin/sleep", "sleep", "600", nullptr); });
  (void)std::signal(SIGUSR2, [](int) {
    munmap(memory, sizeof *memory);  // NOLINT(bugprone-signal-handler): a bare system call
    for (;;) pause();
  });
}

}  // namespace

int main(int argc, char** argv) {
  const std::string role = argc > 1 ? argv[1] : "";
  if (argc != (role == "call" ? 5 : 4)) return 2;
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  memory = static_cast<Memory*>(
      mmap(nullptr, sizeof *memory, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  CatchSignals(role == "call");

  const rdma_addrinfo hints{.ai_flags = role == "serve" ? RAI_PASSIVE : 0,
                            .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* address = nullptr;
  Check(rdma_getaddrinfo(argv[2], argv[3], &hints, &address) == 0, "rdma_getaddrinfo");
  ibv_qp_init_attr qp_attributes{.cap = {Endpoint::kDepth, 2, 1, 1, 0}, .sq_sig_all = 1};
  rdma_cm_id* id = nullptr;
  Check(rdma_create_ep(&id, address, nullptr, &qp_attributes) == 0, "rdma_create_ep");
  if (role == "serve") {
    Check(rdma_listen(id, 1) == 0, "rdma_listen");
    std::puts("listening");
    Check(rdma_get_request(id, &id) == 0, "rdma_get_request");
    Endpoint(id).Serve();
    return 0;
  }
  Endpoint end(id);
  end.Connect();
  if (role == "flood") end.Flood();
  end.Call(std::stoull(argv[4]));
}
