// This library is preloaded into a stock tool that would run ahead of its peer. It blocks the tool
// at that point until the test creates the file that VERBSD_TEST_GATE names.

#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tests/harness/interpose.h"

namespace {

void Hold() {
  const char* gate = std::getenv("VERBSD_TEST_GATE");
  if (gate == nullptr) return;
  std::fputs("held at the gate\n", stderr);
  while (access(gate, F_OK) != 0) usleep(5000);
}

// qperf's server sends its port before it listens. With -R, perftest connects twice, and its server
// does not listen in between.
int RacingConnection() { return std::strcmp(program_invocation_short_name, "qperf") == 0 ? 1 : 2; }

}  // namespace

int rdma_listen(rdma_cm_id* id, int backlog) {
  static int calls = 0;
  const int result = Next(rdma_listen, "rdma_listen")(id, backlog);
  if (++calls == RacingConnection() && result == 0)
    std::fputs("ready for the gated client\n", stderr);
  return result;
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
  static int calls = 0;
  if (++calls == RacingConnection()) Hold();
  return Next(rdma_connect, "rdma_connect")(id, conn_param);
}

// mckey leaves its group and destroys its QP without waiting for its sends.
int rdma_leave_multicast(rdma_cm_id* id, sockaddr* addr) {
  Hold();
  return Next(rdma_leave_multicast, "rdma_leave_multicast")(id, addr);
}
