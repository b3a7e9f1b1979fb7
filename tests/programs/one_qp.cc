// One end of a RoCE connection that makes whichever mistake it is told to, and then waits.
//
//   one-qp OWN_FILE PEER_FILE [KEY=NUMBER...]
//
// The ends exchange addresses through the two files. Each says "connected", waits for a file named
// "go" beside its own, posts `count` requests, and says "status N" for the first that fails or else
// the last. It sleeps whenever it waits, so that many can run at once.
#include <infiniband/verbs.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr uint32_t kDepth = 16;
constexpr uint32_t kQkey = 7;

// The last four are added to what would be right.
std::map<std::string, uint32_t> options{{"ud", 0},
                                        {"opcode", IBV_WR_SEND},
                                        {"count", 0},
                                        {"size", 8},
                                        {"first_size", 0},
                                        {"receives", kDepth},
                                        {"receive_size", 65536},
                                        {"timeout", 14},
                                        {"rnr_retry", 7},
                                        {"gid", 1},
                                        {"wrong_psn", 0},
                                        {"wrong_qp", 0},
                                        {"wrong_rkey", 0},
                                        {"wrong_qkey", 0}};

struct Address {
  ibv_gid gid;
  uint32_t qp, rkey;
  uint64_t buffer;
};

void Check(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::exit(1);
}

void AwaitFile(const std::filesystem::path& path) {
  while (!exists(path)) usleep(10'000);
}

Address Exchange(const Address& own, const std::string& own_file, const std::string& peer_file) {
  std::ofstream(own_file + ".new").write(reinterpret_cast<const char*>(&own), sizeof own);
  std::filesystem::rename(own_file + ".new", own_file);
  AwaitFile(peer_file);
  Address peer{};
  std::ifstream(peer_file).read(reinterpret_cast<char*>(&peer), sizeof peer);
  return peer;
}

void Connect(ibv_qp* qp, const Address& peer, const ibv_ah_attr& route, ibv_mtu mtu) {
  ibv_qp_attr attributes{.path_mtu = mtu,
                         .qkey = kQkey,
                         .rq_psn = 1000,
                         .sq_psn = 1000 + options["wrong_psn"],
                         .dest_qp_num = peer.qp ^ options["wrong_qp"],
                         .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
                         .ah_attr = route,
                         .max_rd_atomic = 1,
                         .max_dest_rd_atomic = 1,
                         .min_rnr_timer = 12,
                         .port_num = 1,
                         .timeout = static_cast<uint8_t>(options["timeout"]),
                         .retry_cnt = 7,
                         .rnr_retry = static_cast<uint8_t>(options["rnr_retry"])};
  const auto enter = [&](ibv_qp_state state, int for_rc, int for_ud) {
    attributes.qp_state = state;
    Check(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | (options["ud"] ? for_ud : for_rc)) == 0,
          "ibv_modify_qp");
  };
  constexpr int kPort = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  enter(IBV_QPS_INIT, kPort | IBV_QP_ACCESS_FLAGS, kPort | IBV_QP_QKEY);
  enter(IBV_QPS_RTR,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        0);
  enter(IBV_QPS_RTS,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
            IBV_QP_MAX_QP_RD_ATOMIC,
        IBV_QP_SQ_PSN);
}

// With `first_size`, the first request has that size and completes before the others are posted.
ibv_wc_status Transfer(ibv_qp* qp, ibv_send_wr request) {
  const uint32_t count = options["count"], first_size = options["first_size"];
  for (uint32_t posted = 0, completed = 0; completed < count;) {
    for (const uint32_t depth = completed == 0 && first_size != 0 ? 1 : kDepth;
         posted < count && posted - completed < depth; ++posted) {
      request.sg_list->length = posted == 0 && first_size != 0 ? first_size : options["size"];
      ibv_send_wr* bad = nullptr;
      Check(ibv_post_send(qp, &request, &bad) == 0, "ibv_post_send");
    }
    usleep(2000);
    for (ibv_wc completion{}; ibv_poll_cq(qp->send_cq, 1, &completion) == 1; ++completed) {
      if (completion.status != IBV_WC_SUCCESS) return completion.status;
    }
  }
  return IBV_WC_SUCCESS;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  for (const std::string& word : std::vector<std::string>(argv + 3, argv + argc)) {
    options.at(word.substr(0, word.find('='))) = std::stoi(word.substr(word.find('=') + 1));
  }
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  ibv_context* context = ibv_open_device(ibv_get_device_list(nullptr)[0]);
  Check(context != nullptr, "ibv_open_device");
  ibv_pd* pd = ibv_alloc_pd(context);
  std::vector<uint8_t> buffer(65536);
  const ibv_mr* mr =
      ibv_reg_mr(pd, buffer.data(), buffer.size(),
                 IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
  ibv_qp_init_attr shape{.send_cq = ibv_create_cq(context, kDepth, nullptr, nullptr, 0),
                         .recv_cq = ibv_create_cq(context, kDepth, nullptr, nullptr, 0),
                         .cap = {kDepth, kDepth, 1, 1},
                         .qp_type = options["ud"] ? IBV_QPT_UD : IBV_QPT_RC,
                         .sq_sig_all = 1};
  ibv_qp* qp = ibv_create_qp(pd, &shape);
  Check(mr != nullptr && qp != nullptr, "creating objects");

  const auto gid_index = static_cast<uint8_t>(options["gid"]);
  Address own{.qp = qp->qp_num, .rkey = mr->rkey, .buffer = reinterpret_cast<uint64_t>(mr->addr)};
  ibv_port_attr port{};
  Check(
      ibv_query_gid(context, 1, gid_index, &own.gid) == 0 && ibv_query_port(context, 1, &port) == 0,
      "querying the port");
  const Address peer = Exchange(own, argv[1], argv[2]);
  ibv_ah_attr route{
      .grh = {.dgid = peer.gid, .sgid_index = gid_index}, .is_global = 1, .port_num = 1};
  Connect(qp, peer, route, port.active_mtu);

  ibv_sge sge{own.buffer, options["receive_size"], mr->lkey};
  for (uint32_t i = 0; i < options["receives"]; ++i) {
    ibv_recv_wr receive{.sg_list = &sge, .num_sge = 1}, *bad = nullptr;
    Check(ibv_post_recv(qp, &receive, &bad) == 0, "ibv_post_recv");
  }
  ibv_send_wr request{
      .sg_list = &sge, .num_sge = 1, .opcode = static_cast<ibv_wr_opcode>(options["opcode"])};
  if (options["ud"]) {
    request.wr.ud = {ibv_create_ah(pd, &route), peer.qp, kQkey + options["wrong_qkey"]};
  } else {
    request.wr.rdma = {peer.buffer, peer.rkey + options["wrong_rkey"]};
  }
  std::puts("connected");
  AwaitFile(std::filesystem::path(argv[1]).replace_filename("go"));
  std::printf("status %d\n", Transfer(qp, request));
  pause();
}
