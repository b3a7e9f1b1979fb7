// Moves data that both ends check, over one RDMA CM connection on either transport.
//
//   checked-traffic serve ADDRESS PORT
//   checked-traffic call ADDRESS PORT ROUNDS   each a WRITE, a SEND each way and a READ
//   checked-traffic flood ADDRESS PORT         WRITEs and READs, for as long as it can
//
// SIGTERM makes a caller's next round its last. SIGUSR1 makes either end exec another program, and
// SIGUSR2 unmap its region and do no more.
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

// Says what the caller has written. A size of 0 is goodbye.
struct Note {
  uint64_t seed;
  uint32_t offset, size;
};

struct Memory {
  std::array<uint8_t, kGuard> before;
  struct {
    std::array<uint8_t, kSize> data;
    Note sent, received;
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

void Fill(std::span<uint8_t> bytes, const Note& note) {
  uint64_t state = note.seed;
  for (uint8_t& byte : bytes.subspan(note.offset, note.size)) {
    state = state * 6364136223846793005 + 1;
    byte = static_cast<uint8_t>(state >> 56);
  }
}

class End {
 public:
  explicit End(rdma_cm_id* id)
      : id_(id),
        mr_(ibv_reg_mr(id->pd, &memory->region, sizeof memory->region,
                       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)) {
    Check(mr_ != nullptr, "ibv_reg_mr");
    PostReceive();
  }

  void Serve() {
    const Keys keys{reinterpret_cast<uint64_t>(memory->region.data.data()), mr_->rkey};
    rdma_conn_param terms = Terms(&keys, sizeof keys);
    Check(rdma_accept(id_, &terms) == 0, "rdma_accept");
    for (Note note = Receive(); note.size != 0; note = Receive()) {
      Expect(note);
      note.seed = ~note.seed;
      Write(note);
      for (ibv_wc sent{}; ibv_poll_cq(id_->send_cq, 1, &sent) == 1;) continue;
      Send(note);
    }
    rdma_cm_event* disconnected = nullptr;
    rdma_get_cm_event(id_->channel, &disconnected);
  }

  void Connect() {
    rdma_conn_param terms = Terms(nullptr, 0);
    Check(rdma_connect(id_, &terms) == 0, "rdma_connect");
    std::memcpy(&theirs_, id_->event->param.conn.private_data, sizeof theirs_);
  }

  void Call(uint64_t rounds) {
    std::mt19937_64 dice(rounds);
    for (uint64_t round = 0; round < rounds; ++round) {
      if (last_round != 0) rounds = round + 1;
      const size_t size = 1 + dice() % (kSize >> dice() % 12);
      const Note note{dice(), static_cast<uint32_t>(dice() % (kSize - size + 1)),
                      static_cast<uint32_t>(size)};
      Write(note);
      Transfer(rdma_post_write, note);
      Send(note);
      for (int request = 0; request < 2; ++request) AwaitSend();
      const Note answer = Receive();
      Check(answer.seed == ~note.seed, "the answer", kWrongByte);
      Transfer(rdma_post_read, note);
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
  static rdma_conn_param Terms(const void* data, uint8_t size) {
    return {data, size, kDepth, kDepth, 0, 7, 7};
  }

  void Write(const Note& note) {
    Fill(memory->region.data, note);
    Fill(expected_, note);
  }

  void Expect(const Note& note) {
    Check(note.offset <= kSize && note.size <= kSize - note.offset, "a note", kWrongByte);
    Fill(expected_, note);
    Check(std::ranges::equal(std::span(memory->region.data), std::span(expected_)), "the data",
          kWrongByte);
    Check(memory->before == decltype(memory->before){} && memory->after == memory->before,
          "the bytes around the region", kWrongByte);
  }

  void Transfer(decltype(rdma_post_read)* post, const Note& note) {
    Check(post(id_, nullptr, &memory->region.data[note.offset], note.size, mr_, 0,
               theirs_.address + note.offset, theirs_.rkey) == 0,
          "posting");
  }

  void Send(const Note& note) {
    memory->region.sent = note;
    Check(rdma_post_send(id_, nullptr, &memory->region.sent, sizeof note, mr_, 0) == 0, "posting");
  }

  void PostReceive() {
    Check(rdma_post_recv(id_, nullptr, &memory->region.received, sizeof(Note), mr_) == 0,
          "posting");
  }

  Note Receive() {
    Await(id_->recv_cq);
    const Note note = memory->region.received;
    PostReceive();
    return note;
  }

  void AwaitSend() { Await(id_->send_cq); }

  void Await(ibv_cq* cq) {
    std::array<pollfd, 2> news{{{cq->channel->fd, POLLIN}, {id_->channel->fd, POLLIN}}};
    for (ibv_wc completion{};;) {
      ibv_req_notify_cq(cq, 0);
      if (const int count = ibv_poll_cq(cq, 1, &completion)) {
        Check(count == 1, "ibv_poll_cq");
        return Check(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
      }
      Check(news[1].revents == 0, "the peer has disconnected");
      if (poll(news.data(), news.size(), -1) <= 0 || news[0].revents == 0) continue;
      void* unused = nullptr;
      Check(ibv_get_cq_event(cq->channel, &cq, &unused) == 0, "ibv_get_cq_event");
    }
  }

  rdma_cm_id* id_;
  ibv_mr* mr_;
  Keys theirs_{};
  std::vector<uint8_t> expected_ = std::vector<uint8_t>(kSize);
};

void CatchSignals(bool calls) {
  if (calls) (void)std::signal(SIGTERM, [](int) { last_round = 1; });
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
  ibv_qp_init_attr shape{.cap = {End::kDepth, 2, 1, 1, 0}, .sq_sig_all = 1};
  rdma_cm_id* id = nullptr;
  Check(rdma_create_ep(&id, address, nullptr, &shape) == 0, "rdma_create_ep");
  if (role == "serve") {
    Check(rdma_listen(id, 1) == 0, "rdma_listen");
    std::puts("listening");
    Check(rdma_get_request(id, &id) == 0, "rdma_get_request");
    End(id).Serve();
    return 0;
  }
  End end(id);
  end.Connect();
  if (role == "flood") end.Flood();
  end.Call(std::stoull(argv[4]));
}
