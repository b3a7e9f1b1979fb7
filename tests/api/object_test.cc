#include <dlfcn.h>

#include <chrono>
#include <cstring>
#include <fstream>

#include "tests/harness/api/fixture.h"

// Parent and thread domains, timestamps, handles, and the numbers of objects that a device offers.
namespace verbsd::api {
namespace {

using Objects = Verbs;

TEST_F(Objects, AParentDomainIsInterchangeableWithItsPd) {
  ibv_td_init_attr plain{};
  ibv_td* thread_domain = ibv_alloc_td(context, &plain);
  ASSERT_NE(thread_domain, nullptr);
  ibv_parent_domain_init_attr attributes{.pd = pd, .td = thread_domain};
  ibv_pd* base = std::exchange(pd, ibv_alloc_parent_domain(context, &attributes));
  ASSERT_NE(pd, nullptr);
  const Buffer target = NewBuffer(kPage);
  ibv_srq_init_attr shape{.attr = {4, 1}};
  Connect({}, {.srq = ibv_create_srq(pd, &shape)});
  EXPECT_EQ(Do(Rdma(IBV_WR_RDMA_WRITE, target.address(), target.mr->rkey), {local.sge(0, 99)}),
            IBV_WC_SUCCESS);
  ASSERT_EQ(PostReceive(b, {remote.sge(0, 99)}), 0);
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {target.sge(0, 99)}), IBV_WC_SUCCESS);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(remote.copy(0, 99), local.copy(0, 99));
  EXPECT_EQ(ibv_dealloc_pd(pd), EBUSY);
  if (is_iwarp()) return;

  Connect({.type = IBV_QPT_UD});
  ibv_ah_attr self = AddressOfSelf();
  ibv_send_wr wr{.opcode = IBV_WR_SEND};
  wr.wr.ud = {ibv_create_ah(base, &self), b.qp->qp_num, kQkey};
  EXPECT_EQ(Do(wr, {}), IBV_WC_SUCCESS);
  wr.wr.ud.ah = ibv_create_ah(ibv_alloc_pd(context), &self);
  EXPECT_EQ(Post(a, wr, {}), EINVAL);
}

TEST_F(Objects, AParentDomainHoldsItsPdAndItsThreadDomain) {
  ibv_context* fresh = ibv_open_device(context->device);
  ibv_td_init_attr plain{};
  ibv_parent_domain_init_attr attributes{.td = ibv_alloc_td(fresh, &plain)};
  ASSERT_NE(attributes.td, nullptr) << "it may be a context's first verb";
  for (ibv_pd* wrong : {static_cast<ibv_pd*>(nullptr), pd}) {
    attributes.pd = wrong;
    EXPECT_EQ(ibv_alloc_parent_domain(fresh, &attributes), nullptr);
    EXPECT_EQ(errno, EINVAL);
  }
  attributes.pd = ibv_alloc_pd(fresh);
  ibv_pd* parent = ibv_alloc_parent_domain(fresh, &attributes);
  ASSERT_NE(parent, nullptr);
  EXPECT_EQ(ibv_dealloc_td(attributes.td), EBUSY);
  EXPECT_EQ(ibv_dealloc_pd(attributes.pd), EBUSY);
  EXPECT_EQ(ibv_dealloc_pd(parent), 0);
  EXPECT_EQ(ibv_dealloc_td(attributes.td), 0);
  EXPECT_EQ(ibv_dealloc_pd(attributes.pd), 0);
  ibv_close_device(fresh);
}

TEST_F(Objects, AContextThatIsOpenedThroughDlsymGetsTheAddedVerbsWithItsFirstCq) {
  void* library = dlopen("libibverbs.so.1", RTLD_LAZY);
  void* function = dlvsym(library, "ibv_open_device", "IBVERBS_1.1");
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "ibv_open_device"), function) << "the wrapper is hidden";
  ibv_context* fresh = reinterpret_cast<decltype(&ibv_open_device)>(function)(context->device);
  ASSERT_NE(ibv_create_cq(fresh, 1, nullptr, nullptr, 0), nullptr);
  ibv_mr* mr = ibv_reg_mr(ibv_alloc_pd(fresh), local.bytes.data(), 1, 0);
  EXPECT_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, ibv_alloc_pd(fresh), nullptr, 0, 0), 0);
  ibv_close_device(fresh);
}

TEST_F(Objects, ThePortsSpeedIsTheRateInSysfs) {
  // Debian 12's libibverbs does not have this function yet.
  const auto query = reinterpret_cast<int (*)(ibv_context*, uint32_t, uint64_t*)>(
      dlvsym(RTLD_DEFAULT, "ibv_query_port_speed", "IBVERBS_1.16"));
  ASSERT_NE(query, nullptr);
  double gigabits = 0;
  std::ifstream(std::string(context->device->ibdev_path) + "/ports/1/rate") >> gigabits;
  uint64_t speed = 0;
  EXPECT_EQ(query(context, 1, &speed), 0);
  EXPECT_EQ(static_cast<double>(speed), 10 * gigabits);
  EXPECT_EQ(query(context, 257, &speed), EINVAL);
  EXPECT_EQ(query(context, 2, &speed), EINVAL);
}

TEST_F(Objects, ATimestampIsOfTheCompletionAndNotOfThePoll) {
  ibv_device_attr_ex device{};
  ASSERT_EQ(ibv_query_device_ex(context, nullptr, &device), 0);
  EXPECT_EQ(device.completion_timestamp_mask, UINT64_MAX);
  EXPECT_EQ(device.hca_core_clock, 1'000'000) << "in kHz";
  const auto now = [&] {
    ibv_values_ex values{.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    EXPECT_EQ(ibv_query_rt_values_ex(context, &values), 0);
    const std::chrono::nanoseconds wall = std::chrono::system_clock::now().time_since_epoch();
    return std::array<int64_t, 2>{values.raw_clock.tv_nsec, wall.count()};
  };
  ibv_cq_init_attr_ex shape{.cqe = 4,
                            .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
  ibv_cq_ex* cq = ibv_create_cq_ex(context, &shape);
  ASSERT_NE(cq, nullptr);
  Connect({}, {.cq = ibv_cq_ex_to_cq(cq)});
  std::vector times{now()};
  for (int i = 0; i < 2; ++i) {
    ASSERT_EQ(PostReceive(b, {remote.sge(0, 8)}), 0);
    ASSERT_EQ(Do({.opcode = IBV_WR_SEND}, {local.sge(0, 8)}), IBV_WC_SUCCESS);
    // A command waits for the worker's burst, which gives both ends their completions.
    EXPECT_EQ(StateOf(b), IBV_QPS_RTS);
    times.push_back(now());
  }
  ASSERT_EQ(ibv_resize_cq(b.cq, 64), 0);
  ibv_poll_cq_attr none{};
  for (size_t i = 0; i < 2; ++i) {
    ASSERT_EQ(ibv_start_poll(cq, &none), 0);
    const std::array stamps{ibv_wc_read_completion_ts(cq), ibv_wc_read_completion_wallclock_ns(cq)};
    ibv_end_poll(cq);
    for (size_t clock = 0; clock < stamps.size(); ++clock) {
      EXPECT_GE(stamps[clock], times[i][clock]);
      EXPECT_LE(stamps[clock], times[i + 1][clock]);
    }
  }
}

TEST_F(Objects, AHandleThatNamesNothingGivesEnoent) {
  const auto with_wrong_handle = [](auto* object, auto verb) {
    const uint32_t real = std::exchange(object->handle, 54321);
    errno = 0;
    verb(object);
    object->handle = real;
    return errno;
  };
  const Endpoint end = NewEndpoint({});
  ibv_srq_init_attr shape{.attr = {4, 1}};
  ibv_srq* srq = ibv_create_srq(pd, &shape);
  EXPECT_THAT((std::array{
                  with_wrong_handle(end.qp, ibv_destroy_qp),
                  with_wrong_handle(end.qp, [&](auto*) { MoveTo(end, IBV_QPS_ERR); }),
                  with_wrong_handle(end.cq, ibv_destroy_cq),
                  with_wrong_handle(end.cq, [](ibv_cq* cq) { ibv_resize_cq(cq, 8); }),
                  with_wrong_handle(end.cq, [&](ibv_cq* cq) { NewEndpoint({.cq = cq}); }),
                  with_wrong_handle(srq, ibv_destroy_srq),
                  with_wrong_handle(srq, [&](auto*) { ibv_query_srq(srq, &shape.attr); }),
                  with_wrong_handle(ibv_alloc_mw(pd, IBV_MW_TYPE_1), ibv_dealloc_mw),
                  with_wrong_handle(local.mr, ibv_dereg_mr),
                  with_wrong_handle(local.mr,
                                    [&](ibv_mr* mr) {
                                      ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, pd, nullptr, 0, 0);
                                    }),
                  with_wrong_handle(pd, ibv_dealloc_pd),
                  with_wrong_handle(pd, [&](auto*) { ibv_create_srq(pd, &shape); }),
              }),
              testing::Each(ENOENT));
}

TEST_F(Objects, AType2WindowOutlivesItsQpAndAnotherMayInvalidateIt) {
  ibv_mw* window = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
  ibv_send_wr bind{.opcode = IBV_WR_BIND_MW}, invalidate{.opcode = IBV_WR_LOCAL_INV};
  invalidate.invalidate_rkey = ibv_inc_rkey(window->rkey);
  bind.bind_mw = {window,
                  invalidate.invalidate_rkey,
                  {remote.mr, remote.address(), 64, IBV_ACCESS_REMOTE_WRITE}};
  Connect();
  ASSERT_EQ(Do(bind, {}), IBV_WC_SUCCESS);
  ibv_qp* binder = a.qp;
  Connect();
  EXPECT_NE(Do(invalidate, {}), IBV_WC_SUCCESS);
  ASSERT_EQ(ibv_destroy_qp(binder), 0);
  EXPECT_EQ(ibv_dereg_mr(remote.mr), EBUSY);
  Connect();
  EXPECT_EQ(Do(invalidate, {}), IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_dereg_mr(remote.mr), 0);
}

TEST_F(Objects, ResettingAQpRemovesItsCompletionsAndNoOthers) {
  ibv_cq* cq = ibv_create_cq(context, 16, nullptr, nullptr, 0);
  Connect({.cq = cq});
  ASSERT_EQ(PostReceive(a, {}), 0);
  ASSERT_EQ(PostReceive(b, {}), 0);
  for (const Endpoint& end : {a, b}) ASSERT_EQ(MoveTo(end, IBV_QPS_ERR), 0);
  ASSERT_EQ(MoveTo(a, IBV_QPS_RESET), 0);
  EXPECT_EQ(NextCompletion(cq).qp_num, b.qp->qp_num);
  ibv_wc more{};
  EXPECT_EQ(ibv_poll_cq(cq, 1, &more), 0);
}

// Each case has a context of its own, with one PD, and makes as many objects as the device offers.
class Advertised : public testing::Test {
 protected:
  void SetUp() override {
    context = ibv_open_device(ibv_get_device_list(nullptr)[0]);
    ASSERT_EQ(ibv_query_device(context, &device), 0);
    pd = ibv_alloc_pd(context);
  }
  void TearDown() override { ibv_close_device(context); }

  // Some hosts raise vm.max_map_count, so the mappings are counted too.
  static void Reach(int limit, const auto& create) {
    int made = 0;
    while (made < limit && create() != nullptr) ++made;
    EXPECT_GT(limit, 0);
    EXPECT_EQ(made, limit) << std::strerror(errno);
    std::ifstream maps("/proc/self/maps");
    EXPECT_LT(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'), 1000);
  }
  ibv_cq* NewCq(int entries) const { return ibv_create_cq(context, entries, nullptr, nullptr, 0); }
  ibv_qp* NewQp(ibv_cq* cq, ibv_qp_type type, ibv_qp_cap capacity = {64, 64, 1, 1, 64}) const {
    ibv_qp_init_attr attributes{.send_cq = cq, .recv_cq = cq, .cap = capacity, .qp_type = type};
    return ibv_create_qp(pd, &attributes);
  }

  ibv_context* context = nullptr;
  ibv_device_attr device{};
  ibv_pd* pd = nullptr;
};

TEST_F(Advertised, Qps) {
  ibv_cq* cq = NewCq(16);
  Reach(device.max_qp, [&] { return NewQp(cq, IBV_QPT_RC); });
}

TEST_F(Advertised, Cqs) {
  Reach(device.max_cq, [&] { return NewCq(16); });
}

TEST_F(Advertised, Srqs) {
  ibv_srq_init_attr shape{.attr = {64, 1}};
  Reach(device.max_srq, [&] { return ibv_create_srq(pd, &shape); });
}

TEST_F(Advertised, Pds) {
  Reach(device.max_pd - 1, [&] { return ibv_alloc_pd(context); });
}

TEST_F(Advertised, Mrs) {
  Reach(device.max_mr, [&] { return ibv_reg_mr(pd, &device, sizeof device, 0); });
}

TEST_F(Advertised, Mws) {
  Reach(device.max_mw, [&] { return ibv_alloc_mw(pd, IBV_MW_TYPE_2); });
}

TEST_F(Advertised, QueueSizes) {
  const auto depth = static_cast<uint32_t>(device.max_qp_wr);
  const auto sges = static_cast<uint32_t>(device.max_sge);
  ibv_cq* cq = NewCq(device.max_cqe);
  ASSERT_NE(cq, nullptr);
  EXPECT_NE(NewQp(cq, IBV_QPT_RC, {depth, depth, sges, sges}), nullptr);
  ibv_srq_init_attr shape{.attr = {static_cast<uint32_t>(device.max_srq_wr),
                                   static_cast<uint32_t>(device.max_srq_sge)}};
  EXPECT_NE(ibv_create_srq(pd, &shape), nullptr);
}

TEST_F(Advertised, DatagramAhs) {
  ibv_ah_attr self{.grh = {.sgid_index = 1}, .is_global = 1, .port_num = 1};
  ASSERT_EQ(ibv_query_gid(context, 1, 1, &self.grh.dgid), 0);
  Reach(device.max_ah, [&] { return ibv_create_ah(pd, &self); });
}

TEST_F(Advertised, DatagramGroups) {
  const auto group = [](int number) {
    return ibv_gid{.raw = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, 1,
                           static_cast<uint8_t>(number >> 8), static_cast<uint8_t>(number)}};
  };
  ibv_cq* cq = NewCq(16);
  for (const int per_group : {1, device.max_mcast_qp_attach}) {
    const int groups = std::min(device.max_mcast_grp, device.max_total_mcast_qp_attach / per_group);
    std::vector<ibv_qp*> qps(static_cast<size_t>(per_group));
    for (ibv_qp*& qp : qps) qp = NewQp(cq, IBV_QPT_UD);
    for (const auto verb : {ibv_attach_mcast, ibv_detach_mcast}) {
      for (int number = 0; number < groups; ++number) {
        const ibv_gid gid = group(number);
        for (ibv_qp* qp : qps) ASSERT_EQ(verb(qp, &gid, 0), 0) << "group " << number;
      }
    }
  }
}

}  // namespace
}  // namespace verbsd::api
