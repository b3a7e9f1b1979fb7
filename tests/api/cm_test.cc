#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <set>
#include <sstream>

#include "tests/harness/api/fixture.h"

// The RDMA CM through stock librdmacm, with both ends on this host.
namespace verbsd::api {
namespace {

struct Address {
  Address(const char* text, uint16_t port) {
    auto& v4 = reinterpret_cast<sockaddr_in&>(storage);
    storage.sin6_port = htons(port);
    storage.sin6_family = inet_pton(AF_INET, text, &v4.sin_addr) == 1 ? AF_INET : AF_INET6;
    if (storage.sin6_family == AF_INET6) inet_pton(AF_INET6, text, &storage.sin6_addr);
  }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  sockaddr_in6 storage{};
};

struct Event {
  rdma_cm_id* id = nullptr;
  int status = 0;
  rdma_conn_param parameters{};
  std::string private_data;
};

class Cm : public testing::Test {
 protected:
  static Event Expect(rdma_event_channel* channel, rdma_cm_event_type type) {
    rdma_cm_event* event = nullptr;
    if (!IsReadable(channel->fd, 20'000) || rdma_get_cm_event(channel, &event) != 0) {
      throw std::runtime_error(std::string("no ") + rdma_event_str(type));
    }
    EXPECT_STREQ(rdma_event_str(event->event), rdma_event_str(type));
    const rdma_conn_param& given = event->param.conn;
    Event copy{event->id, event->status, given,
               given.private_data != nullptr ? static_cast<const char*>(given.private_data) : ""};
    rdma_ack_cm_event(event);
    return copy;
  }

  static rdma_cm_id* NewId(rdma_event_channel* channel, rdma_port_space space = RDMA_PS_TCP) {
    rdma_cm_id* id = nullptr;
    EXPECT_EQ(rdma_create_id(channel, &id, nullptr, space), 0);
    return id;
  }

  static int Bind(rdma_cm_id* id, const char* address, uint16_t port) {
    return rdma_bind_addr(id, Address(address, port).get()) == 0 ? 0 : errno;
  }

  static bool IsIwarp(const rdma_cm_id* id) {
    return id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
  }

  static void AddQp(rdma_cm_id* id) {
    ibv_qp_init_attr attributes{.cap = {4, 4, 1, 1, 0}, .qp_type = id->qp_type};
    ASSERT_EQ(rdma_create_qp(id, nullptr, &attributes), 0);
  }

  static rdma_conn_param With(const char* text) {
    return {.private_data = text,
            .private_data_len = static_cast<uint8_t>(std::strlen(text) + 1),
            .retry_count = 7};
  }

  void Listen(const char* address = "0.0.0.0", int backlog = 0,
              rdma_port_space space = RDMA_PS_TCP) {
    listener = NewId(server, space);
    ASSERT_EQ(Bind(listener, address, 0), 0);
    ASSERT_EQ(rdma_listen(listener, backlog), 0);
    port = ntohs(rdma_get_src_port(listener));
  }

  rdma_cm_id* Resolve(const char* address = "127.0.0.1", rdma_port_space space = RDMA_PS_TCP) {
    rdma_cm_id* id = NewId(client, space);
    EXPECT_EQ(rdma_resolve_addr(id, nullptr, Address(address, port).get(), 2000), 0);
    Expect(client, RDMA_CM_EVENT_ADDR_RESOLVED);
    EXPECT_EQ(rdma_resolve_route(id, 2000), 0);
    Expect(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
  }

  rdma_cm_id* Request(const char* address = "127.0.0.1", rdma_conn_param parameters = With("")) {
    rdma_cm_id* id = Resolve(address);
    AddQp(id);
    EXPECT_EQ(rdma_connect(id, &parameters), 0);
    return id;
  }

  // Sends a command that only a newer librdmacm has. Returns an errno.
  template <typename Body>
  int Write(uint32_t code, const Body& body, size_t response_size = 0) {
    const struct {
      uint32_t code;
      uint16_t in, out;
      Body body;
    } command{code, sizeof body, static_cast<uint16_t>(response_size), body};
    return write(client->fd, &command, sizeof command) < 0 ? errno : 0;
  }

  rdma_cm_id* AcceptNext() { return Accept(Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST).id); }

  static rdma_cm_id* Accept(rdma_cm_id* id) {
    AddQp(id);
    EXPECT_EQ(rdma_accept(id, nullptr), 0);
    return id;
  }

  rdma_event_channel* server = rdma_create_event_channel();
  rdma_event_channel* client = rdma_create_event_channel();
  rdma_cm_id* listener = nullptr;
  uint16_t port = 0;
};

TEST_F(Cm, ConnectsWithPrivateDataAndLimitsThenDisconnects) {
  Listen("::");
  for (const char* address : {"127.0.0.1", "::1"}) {
    rdma_conn_param offer = With("hello");
    offer.responder_resources = 3;
    offer.initiator_depth = 5;
    rdma_cm_id* active = Request(address, offer);
    const Event request = Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST);
    EXPECT_EQ(request.private_data, "hello");
    EXPECT_EQ(request.parameters.private_data_len, IsIwarp(active) ? 6 : 56);
    EXPECT_EQ(request.parameters.responder_resources, 5);
    EXPECT_EQ(request.parameters.initiator_depth, 3);
    EXPECT_EQ(rdma_get_dst_port(request.id), rdma_get_src_port(active));

    AddQp(request.id);
    rdma_conn_param answer = With("welcome");
    ASSERT_EQ(rdma_accept(request.id, &answer), 0);
    EXPECT_EQ(Expect(client, RDMA_CM_EVENT_ESTABLISHED).private_data, "welcome");
    Expect(server, RDMA_CM_EVENT_ESTABLISHED);

    ASSERT_EQ(rdma_disconnect(active), 0);
    Expect(server, RDMA_CM_EVENT_DISCONNECTED);
    ASSERT_EQ(rdma_disconnect(request.id), 0);
    Expect(client, RDMA_CM_EVENT_DISCONNECTED);
    if (!IsIwarp(active)) Expect(client, RDMA_CM_EVENT_TIMEWAIT_EXIT);
    EXPECT_EQ(rdma_destroy_id(request.id), 0);
  }
}

TEST_F(Cm, ARejectSaysWhy) {
  Listen();
  const bool iwarp = IsIwarp(Request());
  ASSERT_EQ(rdma_reject(Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST).id, "full", 5), 0);
  const Event refused = Expect(client, RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(refused.status, iwarp ? -ECONNREFUSED : 28);
  EXPECT_EQ(refused.private_data, "full");
  Request("::1");
  EXPECT_EQ(Expect(client, RDMA_CM_EVENT_REJECTED).status, iwarp ? -ECONNREFUSED : 8)
      << "an IPv4 wildcard hears no IPv6";
}

TEST_F(Cm, AListenerThatGoesRejectsTheRequestsItNeverRead) {
  Listen();
  Request();
  ASSERT_TRUE(IsReadable(server->fd, 20'000));
  ASSERT_EQ(rdma_destroy_id(listener), 0);
  EXPECT_FALSE(IsReadable(server->fd, 0));
  Expect(client, RDMA_CM_EVENT_REJECTED);
}

TEST_F(Cm, RequestsBeyondTheBacklogWaitTheirTurn) {
  Listen("0.0.0.0", 1);
  for (int i = 0; i < 3; ++i) Request();
  std::array<rdma_cm_id*, 3> requests{};
  for (rdma_cm_id*& id : requests) id = Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST).id;
  for (rdma_cm_id* id : requests) Accept(id);
  for (int i = 0; i < 3; ++i) Expect(client, RDMA_CM_EVENT_ESTABLISHED);
}

TEST_F(Cm, PortsConflictAsInLinux) {
  Listen("127.0.0.1");
  EXPECT_EQ(Bind(NewId(client), "127.0.0.1", port), EADDRINUSE);
  EXPECT_EQ(Bind(NewId(client), "::", port), EADDRNOTAVAIL);
  EXPECT_EQ(Bind(NewId(client, RDMA_PS_UDP), "127.0.0.1", port), 0);
  EXPECT_EQ(Bind(NewId(client), "198.51.100.1", 0), EADDRNOTAVAIL);

  int on = 1;
  rdma_cm_id* only_ipv6 = NewId(client);
  ASSERT_EQ(rdma_set_option(only_ipv6, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on), 0);
  EXPECT_EQ(Bind(only_ipv6, "::", port), 0);
  const std::array sharers{NewId(client), NewId(client)};
  for (rdma_cm_id* id : sharers) {
    ASSERT_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof on), 0);
    EXPECT_EQ(Bind(id, "127.0.0.1", 7001), 0);
  }
  EXPECT_EQ(rdma_listen(sharers[0], 1), -1);
}

TEST_F(Cm, OptionsReachTheQp) {
  Listen();
  rdma_cm_id* id = Resolve();
  uint8_t tos = 0x68, timeout = 19;
  ASSERT_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1), 0);
  ASSERT_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1), 0);
  AddQp(id);
  ASSERT_EQ(rdma_connect(id, nullptr), 0);
  rdma_cm_id* passive = AcceptNext();
  Expect(client, RDMA_CM_EVENT_ESTABLISHED);
  for (const rdma_cm_id* end : {id, passive}) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr initial{};
    ASSERT_EQ(ibv_query_qp(end->qp, &attributes, IBV_QP_AV | IBV_QP_TIMEOUT, &initial), 0);
    EXPECT_EQ(attributes.ah_attr.grh.traffic_class, tos);
    EXPECT_EQ(attributes.timeout, timeout);
  }
}

TEST_F(Cm, BothEndsLearnTheRoute) {
  Listen();
  const rdma_cm_id* active = Request();
  const rdma_cm_id* passive = Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST).id;
  EXPECT_EQ(listener->route.addr.dst_addr.sa_family, AF_INET);
  const auto& gids = passive->route.addr.addr.ibaddr;
  ibv_gid own{};
  ASSERT_EQ(ibv_query_gid(passive->verbs, 1, 0, &own), 0);
  EXPECT_THAT(gids.sgid.raw, testing::ElementsAreArray(own.raw));
  EXPECT_EQ(gids.pkey, 0xffff);
  for (const rdma_cm_id* end : {active, passive}) {
    ASSERT_EQ(end->route.num_paths, IsIwarp(end) ? 0 : 1);
    if (IsIwarp(end)) continue;
    const ibv_sa_path_rec& path = *end->route.path_rec;
    EXPECT_THAT(path.dgid.raw, testing::ElementsAreArray(own.raw));
    EXPECT_EQ(path.flow_label, active->route.path_rec->flow_label);
    EXPECT_EQ(std::tuple(path.mtu, path.rate, path.hop_limit, path.packet_life_time),
              std::tuple(IBV_MTU_1024, IBV_RATE_MAX, 64, 16));
  }
}

TEST_F(Cm, OnlyTheWildcardOfAfIbCanBeBound) {
  sockaddr_ib address{.sib_family = AF_IB};
  rdma_cm_id* id = NewId(client, RDMA_PS_IB);
  ASSERT_EQ(rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&address)), 0);
  EXPECT_EQ(rdma_listen(id, 1), -1);
  EXPECT_EQ(errno, ENODEV);
  address.sib_addr.sib_raw[0] = 0xfe;
  EXPECT_EQ(rdma_bind_addr(NewId(client), reinterpret_cast<sockaddr*>(&address)), -1);
  EXPECT_EQ(errno, ENODEV);
}

TEST_F(Cm, AProgramCanWriteEventsOfItsOwn) {
  constexpr uint32_t kCreateId = 0, kGetEvent = 12, kWriteEvent = 24, kUser = 18, kInternal = 19;
  constexpr uint64_t kHandle = 0x1234, kArgument = 0x1122334455667788;
  uint32_t id = 0;
  ASSERT_EQ(Write(kCreateId,
                  std::array<uint64_t, 3>{kHandle, reinterpret_cast<uint64_t>(&id), RDMA_PS_TCP},
                  sizeof id),
            0);
  struct Written {
    uint32_t id, reserved, event, status;
    std::array<uint64_t, 38> argument;
  };
  for (const uint32_t type : {kUser, kInternal}) {
    ASSERT_EQ(Write(kWriteEvent, Written{id, 0, type, 7, {kArgument}}), 0);
    ASSERT_TRUE(IsReadable(client->fd, 0));
    std::array<uint32_t, 84> event{};
    ASSERT_EQ(Write(kGetEvent, event.data(), sizeof event), 0);
    EXPECT_THAT(std::span(event).first(7),
                testing::ElementsAre(kHandle, 0, id, type, 7, 0x55667788, 0x11223344));
  }
  EXPECT_EQ(Write(kWriteEvent, Written{id, 0, RDMA_CM_EVENT_CONNECT_REQUEST}), EINVAL);
  EXPECT_EQ(Write(kWriteEvent, Written{id + 1000, 0, kUser}), ENOENT);
}

TEST_F(Cm, OptionsReachTheQpFromAPathOfTheProgramsOwn) {
  Listen();
  rdma_cm_id* id = NewId(client);
  ASSERT_EQ(rdma_resolve_addr(id, nullptr, Address("127.0.0.1", port).get(), 2000), 0);
  Expect(client, RDMA_CM_EVENT_ADDR_RESOLVED);
  ibv_path_data record{.path = {.flowlabel_hoplimit = htonl(0x12345 << 8 | 9),
                                .tclass = 0x48,
                                .mtu = IBV_MTU_256,
                                .packetlifetime = 19}};
  const auto set_path = [&] {
    return rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &record, sizeof record);
  };
  EXPECT_EQ(set_path(), -1) << "it is not a primary path";
  record.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
  record.path.mtu = IBV_MTU_4096;
  EXPECT_EQ(set_path(), -1) << "the port's MTU is 1024";
  record.path.mtu = IBV_MTU_256;
  ASSERT_EQ(set_path(), 0);
  Expect(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
  AddQp(id);
  ASSERT_EQ(rdma_connect(id, nullptr), 0);
  const rdma_cm_id* passive = AcceptNext();
  Expect(client, RDMA_CM_EVENT_ESTABLISHED);
  for (const rdma_cm_id* end : {static_cast<const rdma_cm_id*>(id), passive}) {
    ibv_qp_attr got{};
    ibv_qp_init_attr initial{};
    ASSERT_EQ(ibv_query_qp(end->qp, &got, IBV_QP_AV | IBV_QP_TIMEOUT, &initial), 0);
    EXPECT_EQ(std::tuple(got.path_mtu, got.timeout, got.ah_attr.grh.traffic_class,
                         got.ah_attr.grh.flow_label),
              std::tuple(IBV_MTU_256, 20, 0x48, 0x12345));
  }
}

TEST_F(Cm, EceIsExchangedOrRejected) {
  Listen();
  for (const bool accepts : {true, false}) {
    rdma_cm_id* active = Resolve();
    ibv_ece offer{.vendor_id = 0x02c9, .options = 0xf0f0}, heard{};
    ASSERT_EQ(rdma_set_local_ece(active, &offer), 0);
    rdma_conn_param without_qp = With("");
    ASSERT_EQ(rdma_connect(active, &without_qp), 0);
    rdma_cm_id* passive = Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    ASSERT_EQ(rdma_get_remote_ece(passive, &heard), 0);
    EXPECT_EQ(std::pair(heard.vendor_id, heard.options), std::pair(0x02c9U, 0xf0f0U));
    if (!accepts) {
      ASSERT_EQ(rdma_reject_ece(passive, nullptr, 0), 0);
      EXPECT_EQ(Expect(client, RDMA_CM_EVENT_REJECTED).status, 35);
      continue;
    }
    heard.options = 0x00f0;
    ASSERT_EQ(rdma_set_local_ece(passive, &heard), 0);
    ASSERT_EQ(rdma_accept(passive, &without_qp), 0);
    Expect(client, RDMA_CM_EVENT_CONNECT_RESPONSE);
    ASSERT_EQ(rdma_get_remote_ece(active, &offer), 0);
    EXPECT_EQ(std::pair(offer.vendor_id, offer.options), std::pair(0x02c9U, 0x00f0U));
  }
}

TEST_F(Cm, UcConnectsToAListenerOfItsTypeAlone) {
  const auto endpoint = [&](int flags, ibv_qp_type type, rdma_event_channel* channel) {
    const rdma_addrinfo hints{.ai_flags = flags, .ai_qp_type = type, .ai_port_space = RDMA_PS_IB};
    rdma_addrinfo* found = nullptr;
    rdma_cm_id* id = nullptr;
    if (rdma_getaddrinfo("127.0.0.1", "7002", &hints, &found) != 0 ||
        rdma_create_ep(&id, found, nullptr, nullptr) != 0 || rdma_migrate_id(id, channel) != 0) {
      throw std::system_error(errno, std::generic_category());
    }
    if (flags & RAI_PASSIVE) {
      EXPECT_EQ(rdma_listen(id, 1), 0);
    } else {
      AddQp(id);
      EXPECT_EQ(rdma_connect(id, nullptr), 0);
    }
    return id;
  };
  endpoint(RAI_PASSIVE, IBV_QPT_UC, server);
  endpoint(0, IBV_QPT_RC, client);
  Expect(client, RDMA_CM_EVENT_REJECTED);
  const rdma_cm_id* active = endpoint(0, IBV_QPT_UC, client);
  const rdma_cm_id* passive = AcceptNext();
  Expect(client, RDMA_CM_EVENT_ESTABLISHED);
  ibv_recv_wr receive{}, *bad_receive = nullptr;
  ASSERT_EQ(ibv_post_recv(passive->qp, &receive, &bad_receive), 0);
  ibv_send_wr send{.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = 42}, *bad_send = nullptr;
  ASSERT_EQ(ibv_post_send(active->qp, &send, &bad_send), 0);
  EXPECT_EQ(NextCompletion(passive->recv_cq).imm_data, 42);
}

TEST_F(Cm, ASendOnlyMemberDoesNotJoinOnTheNetwork) {
  const auto groups = [] {
    std::stringstream text;
    text << std::ifstream("/proc/net/igmp").rdbuf();
    return text.str();
  };
  rdma_cm_id* id = NewId(client, RDMA_PS_UDP);
  ASSERT_EQ(Bind(id, "192.0.2.1", 0), 0);
  Address group("239.1.1.7", 0);
  for (const uint32_t flags :
       {RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, RDMA_MC_JOIN_FLAG_FULLMEMBER}) {
    rdma_cm_join_mc_attr_ex join{RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
                                 flags, group.get()};
    ASSERT_EQ(rdma_join_multicast_ex(id, &join, nullptr), 0);
    Expect(client, RDMA_CM_EVENT_MULTICAST_JOIN);
    EXPECT_EQ(groups().find("070101EF") != std::string::npos,
              flags == RDMA_MC_JOIN_FLAG_FULLMEMBER);
    ASSERT_EQ(rdma_leave_multicast(id, group.get()), 0);
  }
}

TEST_F(Cm, CallsOutOfTurnAndTooMuchDataAreRefused) {
  Listen();
  rdma_cm_id* id = Resolve();
  EXPECT_EQ(rdma_resolve_route(id, 100), -1);
  EXPECT_EQ(rdma_listen(id, 1), -1);
  EXPECT_EQ(rdma_disconnect(id), -1);
  const std::string too_long(56, 'x');
  rdma_conn_param parameters = With(too_long.c_str());
  EXPECT_EQ(rdma_connect(id, &parameters), -1);
  EXPECT_EQ(errno, EINVAL);
}

TEST_F(Cm, AnAddressWithNoRouteIsAnError) {
  ASSERT_EQ(rdma_resolve_addr(NewId(client), nullptr, Address("198.51.100.1", 1).get(), 100), 0);
  EXPECT_EQ(Expect(client, RDMA_CM_EVENT_ADDR_ERROR).status, -ENETUNREACH);
}

TEST_F(Cm, MigrationTakesUnreadEventsAlong) {
  Listen();
  Request();
  ASSERT_TRUE(IsReadable(server->fd, 20'000));
  rdma_event_channel* old = std::exchange(server, rdma_create_event_channel());
  ASSERT_EQ(rdma_migrate_id(listener, server), 0);
  ASSERT_EQ(fcntl(old->fd, F_SETFL, O_NONBLOCK), 0);
  rdma_cm_event* none = nullptr;
  EXPECT_EQ(rdma_get_cm_event(old, &none), -1);
  EXPECT_EQ(errno, EAGAIN);
  rdma_destroy_event_channel(old);
  AcceptNext();
  Expect(client, RDMA_CM_EVENT_ESTABLISHED);
}

TEST_F(Cm, ServiceResolutionNamesADatagramQp) {
  Listen("0.0.0.0", 0, RDMA_PS_UDP);
  rdma_cm_id* id = Resolve("127.0.0.1", RDMA_PS_UDP);
  ASSERT_EQ(rdma_connect(id, nullptr), 0);
  const rdma_cm_id* passive = AcceptNext();
  rdma_cm_event* event = nullptr;
  ASSERT_EQ(rdma_get_cm_event(client, &event), 0);
  EXPECT_EQ(event->event, RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(event->param.ud.qp_num, passive->qp->qp_num);
  EXPECT_EQ(event->param.ud.qkey, RDMA_UDP_QKEY);
}

TEST_F(Cm, AProcessThatIsKilledDisconnectsItsPeer) {
  Listen();
  const pid_t child = fork();
  if (child == 0) {
    client = rdma_create_event_channel();
    Request();
    Expect(client, RDMA_CM_EVENT_ESTABLISHED);
    (void)raise(SIGKILL);
  }
  AcceptNext();
  Expect(server, RDMA_CM_EVENT_ESTABLISHED);
  Expect(server, RDMA_CM_EVENT_DISCONNECTED);
  waitpid(child, nullptr, 0);
}

TEST_F(Cm, EveryEventComesThoughThousandsWait) {
  std::set<rdma_cm_id*> waiting;
  while (waiting.size() < 5000) {
    rdma_cm_id* id = *waiting.insert(NewId(client)).first;
    ASSERT_EQ(rdma_resolve_addr(id, nullptr, Address("127.0.0.1", 1).get(), 2000), 0);
  }
  while (!waiting.empty())
    ASSERT_EQ(waiting.erase(Expect(client, RDMA_CM_EVENT_ADDR_RESOLVED).id), 1);
}

TEST_F(Cm, DestroyingIdsWithdrawsOnlyTheirEventsAndKeepsTheOrder) {
  std::vector<rdma_cm_id*> ids(1000);
  for (rdma_cm_id*& id : ids) {
    id = NewId(client);
    ASSERT_EQ(rdma_resolve_addr(id, nullptr, Address("127.0.0.1", 1).get(), 2000), 0);
  }
  for (size_t i = 0; i < ids.size(); i += 2) ASSERT_EQ(rdma_destroy_id(ids[i]), 0);
  for (size_t i = 1; i < ids.size(); i += 2) {
    ASSERT_EQ(Expect(client, RDMA_CM_EVENT_ADDR_RESOLVED).id, ids[i]);
  }
  EXPECT_FALSE(IsReadable(client->fd, 0));
}

// A busy machine can only make the event later.
TEST_F(Cm, DisconnectedWaitsAWhileForTheLastMessageToBePolled) {
  Listen();
  rdma_cm_id* active = Request();
  rdma_cm_id* passive = AcceptNext();
  for (rdma_event_channel* channel : {client, server}) Expect(channel, RDMA_CM_EVENT_ESTABLISHED);
  ibv_recv_wr receive{}, *bad_receive = nullptr;
  ASSERT_EQ(ibv_post_recv(passive->qp, &receive, &bad_receive), 0);
  ibv_send_wr last{.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad_send = nullptr;
  ASSERT_EQ(ibv_post_send(active->qp, &last, &bad_send), 0);
  ASSERT_EQ(NextCompletion(active->send_cq).status, IBV_WC_SUCCESS);

  const auto start = std::chrono::steady_clock::now();
  ASSERT_EQ(rdma_disconnect(active), 0);
  Expect(server, RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(100));
  EXPECT_EQ(NextCompletion(passive->recv_cq).status, IBV_WC_SUCCESS);
}

// test_api.py also runs this case beside other programs' traffic.
TEST_F(Cm, ALastSendArrivesThoughItsProcessDisconnectsOrExitsAtOnce) {
  Listen();
  constexpr int kRounds = 10;
  std::array<int, 2> turns{};
  ASSERT_EQ(pipe(turns.data()), 0);
  // All children are forked before librdmacm opens the device, which a child could not use.
  for (int child = 0; child < kRounds; ++child) {
    if (fork() != 0) continue;
    close(turns[1]);
    bool disconnects = false;
    if (read(turns[0], &disconnects, 1) != 1) _exit(1);
    client = rdma_create_event_channel();
    rdma_cm_id* id = Request();
    Expect(client, RDMA_CM_EVENT_ESTABLISHED);
    ibv_send_wr last{.opcode = IBV_WR_SEND}, *bad = nullptr;
    ibv_post_send(id->qp, &last, &bad);
    if (disconnects) rdma_disconnect(id);
    std::exit(0);
  }
  for (int round = 0; round < kRounds; ++round) {
    const bool disconnects = round % 2 == 0;
    ASSERT_EQ(write(turns[1], &disconnects, 1), 1);
    rdma_cm_id* id = Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    AddQp(id);
    ibv_recv_wr receive{}, *bad = nullptr;
    ASSERT_EQ(ibv_post_recv(id->qp, &receive, &bad), 0);
    ASSERT_EQ(rdma_accept(id, nullptr), 0);
    Expect(server, RDMA_CM_EVENT_ESTABLISHED);
    Expect(server, RDMA_CM_EVENT_DISCONNECTED);
    rdma_disconnect(id);
    EXPECT_EQ(NextCompletion(id->recv_cq).status, IBV_WC_SUCCESS) << "round " << round;
    wait(nullptr);
    rdma_destroy_qp(id);
    rdma_destroy_id(id);
  }
}

TEST_F(Cm, AChildCannotTakeItsParentsEvent) {
  Listen();
  Request();
  ASSERT_TRUE(IsReadable(server->fd, 20'000));
  rdma_cm_event* event = nullptr;
  const int status = StatusOfChild([&] { return rdma_get_cm_event(server, &event) == -1 ? 0 : 1; });
  EXPECT_EQ(status, 0);
  Expect(server, RDMA_CM_EVENT_CONNECT_REQUEST);
}

TEST_F(Cm, AThreadThatWaitsForAnEventCanBeCancelled) {
  pthread_t waiter{};
  const auto wait = [](void* channel) -> void* {
    rdma_cm_event* event = nullptr;
    rdma_get_cm_event(static_cast<rdma_event_channel*>(channel), &event);
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&waiter, nullptr, wait, client), 0);
  usleep(20'000);
  pthread_cancel(waiter);
  void* result = nullptr;
  pthread_join(waiter, &result);
  EXPECT_EQ(result, PTHREAD_CANCELED);
  EXPECT_NE(Resolve(), nullptr);
}

}  // namespace
}  // namespace verbsd::api
