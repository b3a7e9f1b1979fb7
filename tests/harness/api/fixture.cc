#include "tests/harness/api/fixture.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <chrono>
#include <random>

namespace verbsd::api {

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

bool IsReadable(int fd, int timeout_ms) {
  pollfd waiting{.fd = fd, .events = POLLIN};
  return poll(&waiting, 1, timeout_ms) == 1;
}

bool SharesPages() { return std::getenv("VERBSD_SHARE_PAGES") != nullptr; }

int StatusOfChild(const std::function<int()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body());
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

ibv_wc NextCompletion(ibv_cq* cq) {
  ibv_wc completion{.status = IBV_WC_GENERAL_ERR};
  EXPECT_TRUE(Eventually([&] { return ibv_poll_cq(cq, 1, &completion) != 0; }))
      << "no completion came";
  return completion;
}

void Verbs::SetUp() {
  ibv_device** devices = ibv_get_device_list(nullptr);
  ASSERT_TRUE(devices != nullptr && devices[0] != nullptr) << "run this under verbsctl run";
  context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  ASSERT_NE(context, nullptr);
  pd = ibv_alloc_pd(context);
  local = NewBuffer(64 * kPage);
  remote = NewBuffer(64 * kPage);
}

void Verbs::TearDown() {
  if (context != nullptr) ibv_close_device(context);
}

std::span<uint8_t> Verbs::Map(size_t size) {
  static std::minstd_rand pattern(1);
  const std::span bytes(static_cast<uint8_t*>(mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
                        size);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(pattern() >> 8);
  return bytes;
}

// The buffer starts and ends inside a page, so with shared pages it uses both access methods.
Buffer Verbs::NewBuffer(size_t size, int access) const {
  const std::span<uint8_t> bytes = Map(size + kPage).subspan(64, size);
  return {bytes, ibv_reg_mr(pd, bytes.data(), size, access)};
}

Endpoint Verbs::NewEndpoint(const Options& options) const {
  ibv_cq* cq =
      options.cq != nullptr ? options.cq : ibv_create_cq(context, 1024, nullptr, nullptr, 0);
  ibv_qp_init_attr_ex attributes{.send_cq = cq,
                                 .recv_cq = cq,
                                 .srq = options.srq,
                                 .cap = {options.depth, options.depth, 4, 4, 128},
                                 .qp_type = options.type,
                                 .comp_mask = IBV_QP_INIT_ATTR_PD,
                                 .pd = pd,
                                 .send_ops_flags = options.send_ops_flags};
  if (options.send_ops_flags != 0) attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  return {ibv_create_qp_ex(context, &attributes), cq};
}

ibv_ah_attr Verbs::AddressOfSelf(uint8_t gid_index) const {
  ibv_ah_attr address{
      .grh = {.sgid_index = gid_index, .hop_limit = 1}, .is_global = 1, .port_num = 1};
  EXPECT_EQ(ibv_query_gid(context, 1, gid_index, &address.grh.dgid), 0);
  return address;
}

void Verbs::MoveToRts(const Endpoint& end, uint32_t remote_qp, const Options& options) const {
  const auto when = [](bool condition, int mask) { return condition ? mask : 0; };
  const bool connected = options.type != IBV_QPT_UD;
  const bool reliable = options.type == IBV_QPT_RC;
  ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT,
                         .path_mtu = options.mtu,
                         .qkey = kQkey,
                         .rq_psn = 0xfffff0,
                         .sq_psn = 0xfffff0,
                         .dest_qp_num = remote_qp,
                         .qp_access_flags = kEveryAccess,
                         .ah_attr = AddressOfSelf(),
                         .max_rd_atomic = 4,
                         .max_dest_rd_atomic = 4,
                         .min_rnr_timer = 12,
                         .port_num = 1,
                         .timeout = options.timeout,
                         .retry_cnt = 7,
                         .rnr_retry = options.rnr_retry};
  EXPECT_EQ(ibv_modify_qp(end.qp, &attributes,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                              (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY)),
            0);
  attributes.qp_state = IBV_QPS_RTR;
  EXPECT_EQ(ibv_modify_qp(
                end.qp, &attributes,
                IBV_QP_STATE |
                    when(connected, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
                    when(reliable, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)),
            0);
  attributes.qp_state = IBV_QPS_RTS;
  EXPECT_EQ(ibv_modify_qp(end.qp, &attributes,
                          IBV_QP_STATE | IBV_QP_SQ_PSN |
                              when(reliable, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                                 IBV_QP_MAX_QP_RD_ATOMIC)),
            0);
}

void Verbs::Connect(const Options& for_a, const Options& for_b) {
  a = NewEndpoint(for_a);
  b = NewEndpoint(for_b);
  if (is_iwarp()) return ConnectThroughCm();
  MoveToRts(a, b.qp->qp_num, for_a);
  MoveToRts(b, a.qp->qp_num, for_b);
}

void Verbs::ConnectThroughCm() {
  rdma_event_channel* channel = rdma_create_event_channel();
  const auto next = [&](rdma_cm_event_type type) {
    rdma_cm_event* event = nullptr;
    rdma_get_cm_event(channel, &event);
    EXPECT_EQ(event->event, type);
    rdma_cm_id* id = event->id;
    rdma_ack_cm_event(event);
    return id;
  };
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  rdma_cm_id* listener = nullptr;
  rdma_create_id(channel, &listener, nullptr, RDMA_PS_TCP);
  rdma_create_id(channel, &id_of_a, nullptr, RDMA_PS_TCP);
  ASSERT_EQ(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&loopback)), 0);
  ASSERT_EQ(rdma_listen(listener, 1), 0);
  rdma_resolve_addr(id_of_a, nullptr, rdma_get_local_addr(listener), 1000);
  rdma_resolve_route(next(RDMA_CM_EVENT_ADDR_RESOLVED), 1000);
  rdma_conn_param parameters{
      .responder_resources = 4, .initiator_depth = 4, .qp_num = a.qp->qp_num};
  ASSERT_EQ(rdma_connect(next(RDMA_CM_EVENT_ROUTE_RESOLVED), &parameters), 0);
  parameters.qp_num = b.qp->qp_num;
  ASSERT_EQ(rdma_accept(next(RDMA_CM_EVENT_CONNECT_REQUEST), &parameters), 0);
  for (int end = 0; end < 2; ++end) next(RDMA_CM_EVENT_ESTABLISHED);
  rdma_destroy_id(listener);
}

int Verbs::PostReceive(const Endpoint& end, std::vector<ibv_sge> sges, uint64_t wr_id) {
  ibv_recv_wr wr{.wr_id = wr_id, .sg_list = sges.data(), .num_sge = static_cast<int>(sges.size())};
  ibv_recv_wr* bad = nullptr;
  return end.qp->srq != nullptr ? ibv_post_srq_recv(end.qp->srq, &wr, &bad)
                                : ibv_post_recv(end.qp, &wr, &bad);
}

int Verbs::Post(const Endpoint& end, ibv_send_wr wr, std::vector<ibv_sge> sges) {
  wr.sg_list = sges.data();
  wr.num_sge = static_cast<int>(sges.size());
  ibv_send_wr* bad = nullptr;
  return ibv_post_send(end.qp, &wr, &bad);
}

ibv_wc_status Verbs::Do(ibv_send_wr wr, std::vector<ibv_sge> sges) const {
  wr.send_flags |= IBV_SEND_SIGNALED;
  EXPECT_EQ(Post(a, wr, std::move(sges)), 0);
  const ibv_wc_status status = NextCompletion(a.cq).status;
  if (!is_iwarp() || status != IBV_WC_SUCCESS) return status;
  EXPECT_EQ(Post(a, {.opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED}, {}), 0);
  return NextCompletion(a.cq).status;
}

ibv_send_wr Verbs::Rdma(ibv_wr_opcode opcode, uint64_t address, uint32_t rkey) {
  ibv_send_wr wr{.opcode = opcode};
  if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
    wr.wr.atomic = {.remote_addr = address, .compare_add = 1, .rkey = rkey};
  } else {
    wr.wr.rdma = {address, rkey};
  }
  return wr;
}

ibv_qp_state Verbs::StateOf(const Endpoint& end) {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  EXPECT_EQ(ibv_query_qp(end.qp, &attributes, IBV_QP_STATE, &initial), 0);
  return attributes.qp_state;
}

int Verbs::MoveTo(const Endpoint& end, ibv_qp_state state) {
  ibv_qp_attr attributes{.qp_state = state};
  return ibv_modify_qp(end.qp, &attributes, IBV_QP_STATE);
}

std::optional<ibv_event_type> Verbs::NextEvent(int timeout_ms) const {
  if (!IsReadable(context->async_fd, timeout_ms)) return std::nullopt;
  ibv_async_event event{};
  if (ibv_get_async_event(context, &event) != 0) return std::nullopt;
  ibv_ack_async_event(&event);
  return event.event_type;
}

}  // namespace verbsd::api
