// One end of a connection, for what the stock tools cannot do. It runs on any device, Linux's too.
//
//   cm-peer serve ADDRESS    accepts each connection with its keys. Private data can ask for
//                            "reject", "no-receive", or "bad-lkey": a SEND that fails locally.
//   cm-peer OPERATION ADDRESS   posts one of: write-bad-rkey, read-bad-rkey, send, no-receive
//   cm-peer disconnect ADDRESS  posts a receive, and disconnects
//
// With serve-once it exits after one connection. When a connection has ended, it prints one line of
// what happened on it.
#include <fcntl.h>
#include <rdma/rdma_verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

constexpr size_t kPage = 4096;
constexpr uint32_t kReceiveSize = 64;

struct Keys {
  uint64_t address;  // Each MR has two pages here, the second of which is unmapped.
  uint32_t every_access, no_access, other_pd, unused;
};

void Check(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::exit(1);
}

class Endpoint {
 public:
  explicit Endpoint(rdma_cm_id* id) : id_(id) {
    page_ = static_cast<uint8_t*>(
        mmap(nullptr, 3 * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    const auto key = [&](ibv_pd* pd, int access) {
      const ibv_mr* mr = ibv_reg_mr(pd, page_, 2 * kPage, access);
      Check(mr != nullptr, "ibv_reg_mr");
      return mr->rkey;
    };
    constexpr int kEvery = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                           IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    keys = {reinterpret_cast<uint64_t>(page_), key(id->pd, kEvery), key(id->pd, 0),
            key(ibv_alloc_pd(id->verbs), kEvery)};
    munmap(page_ + kPage, kPage);
  }

  void PostReceive() const {
    ibv_sge sge{keys.address, kReceiveSize, keys.every_access};
    ibv_recv_wr wr{.sg_list = &sge, .num_sge = 1}, *bad = nullptr;
    Check(ibv_post_recv(id_->qp, &wr, &bad) == 0, "ibv_post_recv");
  }

  void Post(ibv_wr_opcode opcode, uint32_t lkey, uint64_t address = 0, uint32_t rkey = 0) const {
    ibv_sge sge{keys.address, kReceiveSize, lkey};
    ibv_send_wr wr{.sg_list = &sge, .num_sge = 1, .opcode = opcode}, *bad = nullptr;
    wr.wr.rdma = {address, rkey};
    ibv_post_send(id_->qp, &wr, &bad);
  }

  void Report() const {
    std::string line = "ended:";
    for (const auto& [name, cq] : {std::pair("send", id_->send_cq), {"receive", id_->recv_cq}}) {
      for (ibv_wc wc{}; ibv_poll_cq(cq, 1, &wc) == 1;) {
        line += std::string(" ") + name + "=" + std::to_string(wc.status);
      }
    }
    fcntl(id_->verbs->async_fd, F_SETFL, O_NONBLOCK);
    for (ibv_async_event event{}; ibv_get_async_event(id_->verbs, &event) == 0;) {
      line += " event=" + std::to_string(event.event_type);
      ibv_ack_async_event(&event);
    }
    const bool written = std::any_of(page_, page_ + kPage, [](uint8_t byte) { return byte != 0; });
    if (written) line += " written";
    std::puts(line.c_str());
    std::fflush(stdout);
  }

  void AwaitDisconnect() const {
    rdma_cm_event* event = nullptr;
    Check(rdma_get_cm_event(id_->channel, &event) == 0, "rdma_get_cm_event");
    rdma_ack_cm_event(event);
  }

  Keys keys{};

 private:
  rdma_cm_id* id_;
  uint8_t* page_;
};

void Serve(rdma_cm_id* listener, bool once) {
  Check(rdma_listen(listener, 1) == 0, "rdma_listen");
  for (rdma_cm_id* id = nullptr;; rdma_destroy_ep(id)) {
    Check(rdma_get_request(listener, &id) == 0, "rdma_get_request");
    const rdma_conn_param& request = id->event->param.conn;
    // RoCE pads private data with zeros.
    const auto* text = static_cast<const char*>(request.private_data);
    const std::string option(text, std::find(text, text + request.private_data_len, '\0'));
    if (option == "reject") {
      Check(rdma_reject(id, text, request.private_data_len) == 0, "rdma_reject");
      continue;
    }
    const Endpoint end(id);
    if (option != "no-receive") end.PostReceive();
    rdma_conn_param parameters{&end.keys, sizeof end.keys, 1, 1};
    Check(rdma_accept(id, &parameters) == 0, "rdma_accept");
    if (option == "bad-lkey") end.Post(IBV_WR_SEND, 0);
    end.AwaitDisconnect();
    end.Report();
    if (once) return;
  }
}

void Call(rdma_cm_id* id, const std::string& operation) {
  const Endpoint end(id);
  rdma_conn_param parameters{operation.data(), static_cast<uint8_t>(operation.size()), 1, 1};
  if (rdma_connect(id, &parameters) != 0) {
    std::printf("refused: %s\n", std::strerror(errno));
    return;
  }
  Keys peer_keys{};
  const rdma_conn_param& reply = id->event->param.conn;
  std::memcpy(&peer_keys, reply.private_data,
              std::min<size_t>(sizeof peer_keys, reply.private_data_len));
  if (operation == "disconnect") {
    end.PostReceive();
    // This waits for the event too.
    Check(rdma_disconnect(id) == 0, "rdma_disconnect");
    return end.Report();
  }
  end.Post(operation == "write-bad-rkey"  ? IBV_WR_RDMA_WRITE
           : operation == "read-bad-rkey" ? IBV_WR_RDMA_READ
                                          : IBV_WR_SEND,
           end.keys.every_access, peer_keys.address, peer_keys.every_access ^ 0x5500);
  end.AwaitDisconnect();
  end.Report();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const bool serves = std::string(argv[1]).starts_with("serve");
  const rdma_addrinfo hints{.ai_flags = serves ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* address = nullptr;
  Check(rdma_getaddrinfo(argv[2], "7471", &hints, &address) == 0, "rdma_getaddrinfo");
  ibv_qp_init_attr qp_attributes{.cap = {4, 4, 1, 1, 0}, .sq_sig_all = 1};
  rdma_cm_id* id = nullptr;
  Check(rdma_create_ep(&id, address, nullptr, &qp_attributes) == 0, "rdma_create_ep");
  serves ? Serve(id, std::strcmp(argv[1], "serve-once") == 0) : Call(id, argv[1]);
}
