// A server for rdma_client that outlives its device, as SPDK does. It keeps one event channel in
// one epoll set, prints each event, and listens again on its address, which is its argument, once
// it can.

#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <sys/epoll.h>

#include <array>
#include <cstdio>
#include <cstdlib>

namespace {

void Require(bool holds, const char* what) {
  if (holds) return;
  std::perror(what);
  std::exit(1);
}

// Returns null if there is no device for the address yet.
rdma_cm_id* Listen(rdma_event_channel* channel, sockaddr* address) {
  rdma_cm_id* id = nullptr;
  if (rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) != 0) return nullptr;
  if (rdma_bind_addr(id, address) == 0 && rdma_listen(id, 1) == 0) {
    std::puts("listening");
    return id;
  }
  Require(rdma_destroy_id(id) == 0, "rdma_destroy_id");
  return nullptr;
}

void Echo(rdma_cm_id* id) {
  static std::array<char, 16> message;
  ibv_qp_init_attr attributes{.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  Require(rdma_create_qp(id, nullptr, &attributes) == 0, "rdma_create_qp");
  ibv_mr* mr = rdma_reg_msgs(id, message.data(), message.size());
  ibv_wc done{};
  Require(mr != nullptr && rdma_post_recv(id, nullptr, message.data(), message.size(), mr) == 0 &&
              rdma_accept(id, nullptr) == 0 && rdma_get_recv_comp(id, &done) == 1 &&
              rdma_post_send(id, nullptr, message.data(), message.size(), mr, 0) == 0 &&
              rdma_get_send_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS,
          "echoing");
  ibv_dereg_mr(mr);
}

void ReportAsyncEvent(ibv_context* context) {
  pollfd readable{.fd = context->async_fd, .events = POLLIN};
  ibv_async_event event{};
  Require(poll(&readable, 1, 20'000) == 1 && (readable.revents & POLLIN) &&
              ibv_get_async_event(context, &event) == 0,
          "ibv_get_async_event");
  std::puts(ibv_event_type_str(event.event_type));
  ibv_ack_async_event(&event);
}

}  // namespace

int main(int /*argc*/, char** argv) {
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const rdma_addrinfo hints{.ai_flags = RAI_PASSIVE};
  rdma_addrinfo* own = nullptr;
  Require(rdma_getaddrinfo(argv[1], "7471", &hints, &own) == 0, "rdma_getaddrinfo");
  rdma_event_channel* channel = rdma_create_event_channel();
  rdma_event_channel* unread = rdma_create_event_channel();  // Only migration ever uses it.
  const int poller = epoll_create1(0);
  epoll_event ready{.events = EPOLLIN};
  Require(channel != nullptr && fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0 &&
              epoll_ctl(poller, EPOLL_CTL_ADD, channel->fd, &ready) == 0,
          "opening a channel");

  for (rdma_cm_id* listener = nullptr;;) {
    if (listener == nullptr) listener = Listen(channel, own->ai_src_addr);
    rdma_cm_event* event = nullptr;
    if (epoll_wait(poller, &ready, 1, listener != nullptr ? -1 : 50) != 1) continue;
    if (rdma_get_cm_event(channel, &event) != 0) {
      Require(errno == EAGAIN, "rdma_get_cm_event");
      continue;
    }
    const rdma_cm_event copy = *event;
    std::puts(rdma_event_str(copy.event));
    rdma_ack_cm_event(event);
    if (copy.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      Require(rdma_migrate_id(copy.id, unread) == 0 && rdma_migrate_id(copy.id, channel) == 0,
              "rdma_migrate_id");
      Echo(copy.id);
    }
    if (copy.event != RDMA_CM_EVENT_DISCONNECTED && copy.event != RDMA_CM_EVENT_DEVICE_REMOVAL)
      continue;
    if (copy.id == listener) {
      ReportAsyncEvent(listener->verbs);
      listener = nullptr;
    } else {
      rdma_destroy_qp(copy.id);
    }
    Require(rdma_destroy_id(copy.id) == 0, "rdma_destroy_id");
  }
}
