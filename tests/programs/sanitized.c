// Two threads share a QP and a CQ, as the verbs allow. A test builds this with each sanitizer.
//
//   sanitized         is correct
//   sanitized FAULT   then commits an overflow, a leak, a race or a shift that is too wide
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kThreads = 2, kDepth = 4, kWrites = 50, kSize = 40 };

static struct ibv_cq* cq;
static struct ibv_qp* qp;
static struct ibv_mr* mr;
static volatile int unguarded;

#ifdef OWN_DEFAULTS
const char* __asan_default_options(void) { return "exitcode=42"; }
#endif

static void Check(int ok, const char* what) {
  if (ok) return;
  printf("failed: %s\n", what);
  exit(2);
}

static void ConnectToItself(void) {
  static struct ibv_qp_attr attributes = {
      .path_mtu = IBV_MTU_1024,
      .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
      .ah_attr = {.grh = {.sgid_index = 1, .hop_limit = 1}, .is_global = 1, .port_num = 1},
      .port_num = 1,
      .timeout = 18,
      .retry_cnt = 7};
  const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                       IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                           IBV_QP_MAX_QP_RD_ATOMIC};
  attributes.dest_qp_num = qp->qp_num;
  Check(ibv_query_gid(qp->context, 1, 1, &attributes.ah_attr.grh.dgid) == 0, "ibv_query_gid");
  for (int step = 0; step < 3; ++step) {
    attributes.qp_state = IBV_QPS_INIT + step;
    Check(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | masks[step]) == 0, "ibv_modify_qp");
  }
}

// Each thread takes one completion for each WRITE, though not always its own.
static void* Write(void* target) {
  for (int count = 1; count <= kWrites; ++count) {
    char data[kSize];
    memset(data, count, sizeof data);
    struct ibv_sge part = {(uintptr_t)data, sizeof data};
    struct ibv_send_wr request = {.sg_list = &part,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_RDMA_WRITE,
                                  .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
                                  .wr.rdma = {(uintptr_t)target, mr->rkey}};
    struct ibv_send_wr* refused = NULL;
    Check(ibv_post_send(qp, &request, &refused) == 0, "ibv_post_send");
    struct ibv_wc completion = {0};
    while (ibv_poll_cq(cq, 1, &completion) == 0) sched_yield();
    Check(completion.status == IBV_WC_SUCCESS, "a WRITE");
  }
  return NULL;
}

static void* Count(void* unused) {
  ++unguarded;
  return unused;
}

static void InThreads(void* (*run)(void*), char* memory) {
  pthread_t threads[kThreads];
  for (int i = 0; i < kThreads; ++i) pthread_create(&threads[i], NULL, run, memory + i * kSize);
  for (int i = 0; i < kThreads; ++i) pthread_join(threads[i], NULL);
}

static void Commit(const char* fault, char* memory) {
  if (strcmp(fault, "overflow") == 0) memory[kThreads * kSize + unguarded] = 0;
  if (strcmp(fault, "race") == 0) InThreads(Count, memory);
  if (strcmp(fault, "shift") == 0) unguarded = 1 << (unguarded + 40);
  if (strcmp(fault, "leak") != 0) return;
  for (int i = 0; i < 10; ++i) unguarded += malloc(kSize) != NULL;
}

int main(int argc, char** argv) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  Check(devices && devices[0], "ibv_get_device_list");
  struct ibv_context* context = ibv_open_device(devices[0]);
  Check(context != NULL, "ibv_open_device");
  struct ibv_pd* pd = ibv_alloc_pd(context);
  char* memory = calloc(kThreads, kSize);
  mr = ibv_reg_mr(pd, memory, kThreads * kSize, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  cq = ibv_create_cq(context, kDepth, NULL, NULL, 0);
  qp = ibv_create_qp(
      pd,
      &(struct ibv_qp_init_attr){
          .send_cq = cq, .recv_cq = cq, .cap = {kDepth, 1, 1, 1, kSize}, .qp_type = IBV_QPT_RC});
  Check(mr && qp, "creating the objects");
  ConnectToItself();
  InThreads(Write, memory);
  for (int i = 0; i < kThreads * kSize; ++i) Check(memory[i] == kWrites, "the data");
  puts("the data arrived");
  fflush(stdout);
  if (argc > 1) Commit(argv[1], memory);

  Check(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd) &&
            !ibv_close_device(context),
        "destroying the objects");
  ibv_free_device_list(devices);
  free(memory);
}
