#include <rdma/ib_user_verbs.h>

#include <map>

#include "tests/harness/api/fixture.h"

// Events that a program reads late, when more are waiting than their pipe can hold.
namespace verbsd::api {
namespace {

class LateEvents : public Verbs {
 protected:
  static constexpr int kLargestPipe = 1 << 20;
  static constexpr int kMore = 3000;

  // Raises one event after another until the pipe is full, and kMore more. Returns the count.
  static int Overfill(int event_size, const std::function<void()>& raise) {
    const int count = kLargestPipe / event_size + kMore;
    for (int i = 0; i < count && !HasFailure(); ++i) raise();
    return count;
  }

  // A QP in error completes each WR at once.
  Endpoint NewEndpointInError(ibv_comp_channel* channel) const {
    const Endpoint end = NewEndpoint({.cq = ibv_create_cq(context, 16, nullptr, channel, 0)});
    EXPECT_EQ(MoveTo(end, IBV_QPS_ERR), 0);
    return end;
  }

  // The worker raises the event at the end of its burst, for which a command waits. To arm the CQ
  // again before that would merge two events.
  static void RaiseCompletionEvent(const Endpoint& end) {
    ibv_req_notify_cq(end.cq, 0);
    PostReceive(end, {});
    NextCompletion(end.cq);
    StateOf(end);
  }
};

TEST_F(LateEvents, EveryCompletionEventComes) {
  ibv_comp_channel* channel = ibv_create_comp_channel(context);
  const Endpoint loud = NewEndpointInError(channel), quiet = NewEndpointInError(channel);
  const int count =
      Overfill(sizeof(ib_uverbs_comp_event_desc), [&] { RaiseCompletionEvent(loud); });
  RaiseCompletionEvent(quiet);

  std::map<ibv_cq*, int> events;
  for (int i = 0; i < count + 1 && IsReadable(channel->fd, 10'000); ++i) {
    ibv_cq* cq = nullptr;
    void* unused = nullptr;
    ASSERT_EQ(ibv_get_cq_event(channel, &cq, &unused), 0);
    ++events[cq];
  }
  EXPECT_EQ(events[loud.cq], count);
  EXPECT_EQ(events[quiet.cq], 1);
  EXPECT_FALSE(IsReadable(channel->fd, 0));
}

// A QP with an SRQ raises an event each time that it enters the error state.
TEST_F(LateEvents, EveryAsynchronousEventComes) {
  ibv_srq_init_attr shape{.attr = {.max_wr = 1, .max_sge = 1}};
  const Endpoint end = NewEndpoint({.srq = ibv_create_srq(pd, &shape)});
  const int count = Overfill(sizeof(ib_uverbs_async_event_desc), [&] {
    MoveTo(end, IBV_QPS_ERR);
    MoveTo(end, IBV_QPS_RESET);
  });
  int taken = 0;
  while (taken < count && NextEvent() == IBV_EVENT_QP_LAST_WQE_REACHED) ++taken;
  EXPECT_EQ(taken, count);
}

}  // namespace
}  // namespace verbsd::api
