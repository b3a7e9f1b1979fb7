// A server and its 16 clients that sleep in epoll, as Valkey and its benchmark do. Each client has
// one request of 64 bytes outstanding. On RDMA, each connection has its own CQ and channel.
//
// Usage: bench-request-reply serve|ask tcp|rdma ADDRESS
//
// Each end prints how many messages it received, and its CPU seconds meanwhile.

#include <netinet/tcp.h>
#include <rdma/rdma_verbs.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <ctime>
#include <deque>
#include <span>
#include <string_view>

#include "tests/bench/program.h"

namespace verbsd::bench {
namespace {

constexpr int kClients = 16;
constexpr long kRequestsEach = 6000;
constexpr size_t kSize = 64;

class TcpConnection {
 public:
  static int Listen(const char* address) {
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    Require(bind(listener, Address(address).get(), Address::kSize) == 0 &&
                listen(listener, kClients) == 0,
            "listening");
    return listener;
  }

  explicit TcpConnection(int listener) : fd_(accept(listener, nullptr, nullptr)) {
    SetOption(fd_, IPPROTO_TCP, TCP_NODELAY, 1);
  }
  explicit TcpConnection(const char* address) : fd_(socket(AF_INET, SOCK_STREAM, 0)) {
    Require(connect(fd_, Address(address).get(), Address::kSize) == 0, "connect");
    SetOption(fd_, IPPROTO_TCP, TCP_NODELAY, 1);
  }

  int fd() const { return fd_; }
  void Send() { Require(write(fd_, message_.data(), kSize) == kSize, "write"); }
  // Returns how many messages have come.
  int Receive() { return read(fd_, message_.data(), kSize) == kSize ? 1 : 0; }

 private:
  int fd_;
  std::array<char, kSize> message_{};
};

class RdmaConnection {
 public:
  static rdma_cm_id* Listen(const char* address) {
    rdma_cm_id* listener = NewId(address, RAI_PASSIVE);
    Require(rdma_listen(listener, kClients) == 0, "rdma_listen");
    return listener;
  }

  explicit RdmaConnection(rdma_cm_id* listener) {
    Require(rdma_get_request(listener, &id_) == 0, "rdma_get_request");
    MakeQp();
    Require(rdma_accept(id_, nullptr) == 0, "rdma_accept");
  }
  explicit RdmaConnection(const char* address) : id_(NewId(address, 0)) {
    MakeQp();
    Require(rdma_connect(id_, nullptr) == 0, "rdma_connect");
  }

  int fd() const { return channel_->fd; }

  void Send() {
    const int flags = ++sent_ % kDepth == 0 ? IBV_SEND_SIGNALED : 0;
    Require(rdma_post_send(id_, nullptr, outgoing(), kSize, region_, flags) == 0, "rdma_post_send");
  }

  int Receive() {
    ibv_cq* cq = nullptr;
    void* unused = nullptr;
    Require(ibv_get_cq_event(channel_, &cq, &unused) == 0 && ibv_req_notify_cq(cq, 0) == 0,
            "taking an event");
    ibv_ack_cq_events(cq, 1);
    int messages = 0;
    for (ibv_wc completion{}; ibv_poll_cq(cq, 1, &completion) == 1;) {
      if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV) continue;
      PostReceive();
      ++messages;
    }
    return messages;
  }

 private:
  static constexpr uint32_t kDepth = 64;

  static rdma_cm_id* NewId(const char* address, int flags) {
    const rdma_addrinfo hints{.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    rdma_addrinfo* found = nullptr;
    rdma_cm_id* id = nullptr;
    Require(rdma_getaddrinfo(address, "7471", &hints, &found) == 0 &&
                rdma_create_ep(&id, found, nullptr, nullptr) == 0,
            "rdma_create_ep");
    return id;
  }

  void MakeQp() {
    channel_ = ibv_create_comp_channel(id_->verbs);
    ibv_cq* cq = ibv_create_cq(id_->verbs, 4 * kDepth, nullptr, channel_, 0);
    ibv_qp_init_attr attributes{
        .send_cq = cq, .recv_cq = cq, .cap = {2 * kDepth, 2, 1, 1}, .qp_type = IBV_QPT_RC};
    Require(cq != nullptr && ibv_req_notify_cq(cq, 0) == 0 &&
                rdma_create_qp(id_, nullptr, &attributes) == 0,
            "rdma_create_qp");
    region_ = rdma_reg_msgs(id_, messages_.data(), messages_.size());
    PostReceive();
  }

  void PostReceive() {
    Require(rdma_post_recv(id_, nullptr, messages_.data(), kSize, region_) == 0, "rdma_post_recv");
  }
  char* outgoing() { return &messages_[kSize]; }

  rdma_cm_id* id_ = nullptr;
  ibv_comp_channel* channel_ = nullptr;
  ibv_mr* region_ = nullptr;
  uint32_t sent_ = 0;
  // A real connection has large buffers, so no two connections' messages share a page.
  std::array<char, 4096> messages_{};
};

template <typename Connection>
void Run(bool serves, const char* address) {
  std::deque<Connection> connections;
  if (serves) {
    const auto listener = Connection::Listen(address);
    while (connections.size() < kClients) connections.emplace_back(listener);
  }
  while (connections.size() < kClients) connections.emplace_back(address);

  const int poller = epoll_create1(0);
  const std::clock_t start = std::clock();
  for (uint32_t i = 0; i < kClients; ++i) {
    epoll_event event{EPOLLIN, {.u32 = i}};
    epoll_ctl(poller, EPOLL_CTL_ADD, connections[i].fd(), &event);
    if (!serves) connections[i].Send();
  }
  std::array<long, kClients> received{};
  for (long total = 0; total < kClients * kRequestsEach;) {
    std::array<epoll_event, kClients> events{};
    const int ready = epoll_wait(poller, events.data(), kClients, 10'000);
    Require(ready > 0, "waiting for a message");
    for (const epoll_event& event : std::span(events).first(ready)) {
      const uint32_t i = event.data.u32;
      if (connections[i].Receive() == 0) continue;
      ++total;
      if (++received[i] < kRequestsEach || serves) connections[i].Send();
    }
  }
  std::printf("%ld %f\n", kClients * kRequestsEach,
              static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
}

}  // namespace
}  // namespace verbsd::bench

int main(int count, char** arguments) {
  using namespace verbsd::bench;
  Require(count == 4, "three arguments are needed");
  (std::string_view(arguments[2]) == "tcp"
       ? Run<TcpConnection>
       : Run<RdmaConnection>)(std::string_view(arguments[1]) == "serve", arguments[3]);
}
