// Makes connections one after another, and ends each as soon as it can. It runs on any device.
//
//   many-connections serve|call ADDRESS CONNECTIONS MOST_MESSAGES
//
// The ends take turns to send, the caller first, from one to MOST_MESSAGES messages. The end that
// has the last one at once disconnects or destroys its QP. With no messages, the caller does.
#include <rdma/rdma_verbs.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string_view>

namespace {

constexpr int kMaxMessages = 4;
using Message = std::array<uint16_t, 500>;

int connection = 0;

void Check(bool ok, const char* what) {
  if (ok) return;
  std::fprintf(stderr, "connection %d: %s failed (errno: %m)\n", connection, what);
  std::exit(1);
}

Message MessageNumber(int turn) {
  Message message;
  std::iota(message.begin(), message.end(), static_cast<uint16_t>(connection * 7 + turn));
  return message;
}

void Converse(rdma_cm_id* id, bool serves, int turns) {
  std::array<Message, kMaxMessages> messages{};
  const auto sends_in = [&](int turn) { return (turn % 2 == 1) == serves; };
  ibv_mr* mr = rdma_reg_msgs(id, messages.data(), sizeof messages);
  Check(mr != nullptr, "rdma_reg_msgs");
  for (int turn = 0; turn < turns; ++turn) {
    if (sends_in(turn)) continue;
    Check(rdma_post_recv(id, nullptr, &messages[turn], sizeof(Message), mr) == 0, "rdma_post_recv");
  }
  // Some programs ask for no READs at all.
  const auto reads = static_cast<uint8_t>(connection % 5 != 0);
  rdma_conn_param terms{.responder_resources = reads, .initiator_depth = reads};
  Check((serves ? rdma_accept : rdma_connect)(id, &terms) == 0, "connecting");

  for (int turn = 0; turn < turns; ++turn) {
    ibv_wc done{};
    if (sends_in(turn)) {
      messages[turn] = MessageNumber(turn);
      Check(rdma_post_send(id, nullptr, &messages[turn], sizeof(Message), mr, 0) == 0 &&
                rdma_get_send_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS,
            "a SEND");
    } else {
      Check(rdma_get_recv_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS, "a receive");
      Check(messages[turn] == MessageNumber(turn), "the check of the data");
    }
  }

  if (turns == 0 ? serves : sends_in(turns - 1)) {
    rdma_cm_event* event = nullptr;
    Check(rdma_get_cm_event(id->channel, &event) == 0 && event->event == RDMA_CM_EVENT_DISCONNECTED,
          "waiting for the end");
    rdma_ack_cm_event(event);
  } else if (connection / kMaxMessages % 2 == 0) {
    Check(rdma_disconnect(id) == 0, "rdma_disconnect");
  }
  rdma_destroy_ep(id);
  rdma_dereg_mr(mr);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5 || std::atoi(argv[4]) > kMaxMessages) return 2;
  const bool serves = std::string_view(argv[1]) == "serve";
  const int connections = std::atoi(argv[3]), most_messages = std::atoi(argv[4]);
  const rdma_addrinfo hints{.ai_flags = serves ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* address = nullptr;
  Check(rdma_getaddrinfo(argv[2], "7471", &hints, &address) == 0, "rdma_getaddrinfo");
  const auto new_endpoint = [&] {
    ibv_qp_init_attr attributes{.cap = {kMaxMessages, kMaxMessages, 1, 1, 0}, .sq_sig_all = 1};
    rdma_cm_id* id = nullptr;
    Check(rdma_create_ep(&id, address, nullptr, &attributes) == 0, "rdma_create_ep");
    return id;
  };

  // The caller's first endpoint only keeps the device's PD, which outlives each connection's MR.
  rdma_cm_id* first = new_endpoint();
  if (serves) Check(rdma_listen(first, connections) == 0, "rdma_listen");
  for (; connection < connections; ++connection) {
    rdma_cm_id* id = serves ? nullptr : new_endpoint();
    if (serves) Check(rdma_get_request(first, &id) == 0, "rdma_get_request");
    Converse(id, serves, most_messages == 0 ? 0 : 1 + connection % most_messages);
  }
  std::printf("%d connections\n", connection);
}
