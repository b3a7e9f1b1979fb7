#include <infiniband/sa.h>
#include <sys/stat.h>

#include <optional>

#include <gtest/gtest.h>

#include "daemon/cm/ucma_abi.h"
#include "datapath/capture/capture_ring.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/fuzz/live_daemon.h"
#include "verbs_shim/abi/cm_events.h"
#include "verbs_shim/abi/own_commands.h"
#include "verbs_shim/abi/tcp_port.h"

// Fuzzes the control socket. Each request starts well formed, naming objects that exist, and may
// then be mutated. Two device contexts and two event channels can name each other's objects.
namespace verbsd::fuzz {
namespace {

constexpr uint32_t kEx = IB_USER_VERBS_CMD_FLAG_EXTENDED;
constexpr uint16_t kListenPort = 7000;

class CommandsRun {
 public:
  explicit CommandsRun(Input& input) : input_(input) {}

  void Step() {
    const uint8_t choice = input_.Byte();
    side_ = &sides_[choice >> 7];
    // clang-format off
    switch (choice % 16) {
      case 0:         return CreateObject();
      case 1:         return choice & 0x40 ? UseXrc() : CreateQueue();
      case 2:         return UseObject();
      case 3:         return DestroyObject();
      case 4:         return CreatePdCqAndQp();
      case 5:         return ModifyQp();
      case 6:         return Listen();
      case 7:         return Connect();
      case 8:         return TakeEvent();
      case 9:         return RunHandshake();
      case 10:        return ActOnConnection();
      case 11:        return PrepareId();
      case 12:        return UseId();
      case 13:        return Close();
      case 14:        return SendArbitraryRequest();
      default:        return Report();
    }
    // clang-format on
  }

 private:
  struct KnownQp {
    uint32_t handle = 0;
    uint32_t number = 0;
    ibv_qp_type type = IBV_QPT_RC;
  };

  struct Side {
    std::optional<Client> context;
    std::optional<Client> channel;
    Answer opened_channel;
    std::vector<KnownQp> qps{{}};
    std::vector<uint32_t> ids{0};  // CM ids, and the ids of multicast joins.
  };

  Side& Other() { return sides_[side_ == sides_.data()]; }
  // Chooses an element, with a bias towards the newest.
  auto Recent(const auto& all) { return all[all.size() - 1 - input_.Below(all.size())]; }
  uint32_t Handle() { return input_.Near(input_.Below(4) / 2); }
  uint32_t Id() { return input_.Near(Recent((input_.Rarely() ? sides_[0] : *side_).ids)); }
  uint32_t Count() { return input_.Near(input_.OneOf({4U, 1U, 32U, 1024U, 1U << 15})); }

  Answer Send(Client& client, abi::Request request, Buffer body, std::span<const int> fds = {}) {
    if (input_.MaybeMutate(body) && input_.Rarely()) body.resize(input_.Below(abi::kMaxBody + 8));
    return client.Call(request, body, fds);
  }

  Answer Verbs(uint32_t code, const auto& command, std::span<const int> fds = {}) {
    if (!side_->context) {
      EXPECT_TRUE(side_->context.emplace().OpenDevice(device_).ok());
    }
    struct stat status {};
    if (!pipes_.empty()) fstat(pipes_.back().get(), &status);
    return Send(*side_->context, {.call = abi::Call::kUverbs, .argument = status.st_ino},
                VerbsCommand(code, AsBytes(command)), fds);
  }

  Answer Cm(uint32_t code, const auto& command) {
    if (!side_->channel) side_->opened_channel = side_->channel.emplace().OpenCm(device_);
    const bool migrates = code == RDMA_USER_CM_CMD_MIGRATE_ID && !input_.Rarely();
    const uint64_t token = (migrates ? Other() : *side_).opened_channel.reply.token;
    return Send(*side_->channel, {.call = abi::Call::kUcma, .argument = token},
                CmCommand(code, AsBytes(command)));
  }

  void KeepPipe(Answer answer) {
    if (!answer.fds.empty()) pipes_.push_back(std::move(answer.fds[0]));
  }

  void RegisterRegion() {
    const uint64_t start = input_.Near(LiveDaemon::MemoryAddress());
    const ib_uverbs_reg_mr command{
        0, start, input_.Near(uint64_t{8192}), input_.Near(start), Handle(), input_.Near(0x1fU)};
    VerbsWithPages(IB_USER_VERBS_CMD_REG_MR, command);
  }

  void ReregisterRegion(uint32_t handle) {
    const uint64_t start = input_.Near(LiveDaemon::MemoryAddress());
    VerbsWithPages(
        IB_USER_VERBS_CMD_REREG_MR,
        ib_uverbs_rereg_mr{0, handle, input_.Below(9), start, input_.Near(uint64_t{8192}),
                           input_.Near(start), Handle(), input_.Near(0x1fU)});
  }

  void VerbsWithPages(uint32_t code, const auto& command) {
    if (!input_.Flag()) return void(Verbs(code, command));
    const UniqueFd pages = MakePages(input_.OneOf({8192, 4096, 0}), !input_.Rarely());
    Verbs(code, command, std::array{pages.get()});
  }

  void CreateObject() {
    const uint32_t choice = input_.Below(6);
    if (choice == 0) Verbs(IB_USER_VERBS_CMD_ALLOC_PD, uint64_t{});
    if (choice == 1) RegisterRegion();
    if (choice == 2) {
      Verbs(IB_USER_VERBS_CMD_ALLOC_MW, ib_uverbs_alloc_mw{0, Handle(), input_.Near<uint8_t>(2)});
    }
    if (choice == 3) {
      ib_uverbs_create_ah command{
          .pd_handle = Handle(),
          .attr = {
              .grh = {.sgid_index = input_.Near(kLoopbackGid)}, .is_global = 1, .port_num = 1}};
      std::ranges::copy(ChooseGid().bytes, command.attr.grh.dgid);
      Verbs(IB_USER_VERBS_CMD_CREATE_AH, command);
    }
    if (choice == 4) KeepPipe(Verbs(IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, uint64_t{}));
    if (choice == 5) KeepPipe(Verbs(IB_USER_VERBS_CMD_GET_CONTEXT, uint64_t{}));
  }

  void CreateQp(bool extended) {
    const auto type = input_.OneOf(
        {IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_RC, IBV_QPT_XRC_SEND, IBV_QPT_UC});
    const ib_uverbs_create_qp command{.pd_handle = Handle(),
                                      .send_cq_handle = Handle(),
                                      .max_send_wr = Count(),
                                      .max_recv_wr = Count(),
                                      .max_send_sge = input_.Near(1U),
                                      .max_inline_data = input_.Near(0U),
                                      .qp_type = static_cast<uint8_t>(type),
                                      .is_srq = input_.Flag()};
    const Bytes common = AsBytes(command).subspan(sizeof command.response);
    const Answer answer = extended ? Verbs(IB_USER_VERBS_EX_CMD_CREATE_QP | kEx,
                                           Input(common).Any<ib_uverbs_ex_create_qp>())
                                   : Verbs(IB_USER_VERBS_CMD_CREATE_QP, command);
    const auto made = answer.As<ib_uverbs_create_qp_resp>();
    if (answer.ok()) side_->qps.push_back({made.qp_handle, made.qpn, type});
  }

  void CreateQueue() {
    const uint32_t choice = input_.Below(5);
    const int channel = input_.Flag() ? 0 : -1;
    if (choice == 0) {
      Verbs(IB_USER_VERBS_CMD_CREATE_CQ, ib_uverbs_create_cq{0, 1, Count(), 0, channel});
    }
    if (choice == 1) {
      Verbs(IB_USER_VERBS_EX_CMD_CREATE_CQ | kEx, ib_uverbs_ex_create_cq{2, Count(), 0, channel});
    }
    if (choice == 2) {
      Verbs(IB_USER_VERBS_CMD_CREATE_SRQ,
            ib_uverbs_create_srq{0, 3, Handle(), Count(), input_.Near(1U)});
    }
    if (choice >= 3) CreateQp(choice == 4);
  }

  void UseXrc() {
    const uint32_t choice = input_.Below(6);
    const KnownQp known = Recent(input_.Among(sides_).qps);
    if (choice == 0) {
      Verbs(abi::OpenXrcd::kCode, abi::OpenXrcd{0, 0, input_.Below(2), input_.OneOf({0, -1}),
                                                input_.OneOf({O_CREAT, 0, O_CREAT | O_EXCL})});
    }
    if (choice == 1) Verbs(IB_USER_VERBS_CMD_CLOSE_XRCD, ib_uverbs_close_xrcd{Handle()});
    if (choice == 2)
      Verbs(abi::MakeXrcSrq::kCode, abi::MakeXrcSrq{0, Handle(), Handle(), Handle()});
    if (choice == 3) Verbs(IB_USER_VERBS_CMD_DESTROY_QP, ib_uverbs_destroy_qp{0, known.handle});
    if (choice < 4) return;
    const Answer answer =
        Verbs(choice == 4 ? abi::kCreateXrcTarget : uint32_t{IB_USER_VERBS_CMD_OPEN_QP},
              ib_uverbs_open_qp{0, 4, Handle(), input_.Near(known.number), IBV_QPT_XRC_RECV});
    const auto made = answer.As<ib_uverbs_create_qp_resp>();
    if (answer.ok()) side_->qps.push_back({made.qp_handle, made.qpn, IBV_QPT_XRC_RECV});
  }

  void CreatePdCqAndQp() {
    Verbs(IB_USER_VERBS_CMD_ALLOC_PD, uint64_t{});
    Verbs(IB_USER_VERBS_CMD_CREATE_CQ, ib_uverbs_create_cq{0, 1, 4, 0, -1});
    CreateQp(false);
  }

  void ModifyQp() {
    const KnownQp qp = Recent(side_->qps);
    const uint32_t peer = Recent(input_.Among(sides_).qps).number;
    const uint32_t first = input_.Flag() ? input_.Below(IBV_QPS_ERR + 1) : uint32_t{IBV_QPS_INIT};
    const uint32_t last = std::max<uint32_t>(first, IBV_QPS_RTS - input_.Below(4));
    for (uint32_t state = first; state <= last; ++state) {
      ib_uverbs_modify_qp command = TransitionTo(ibv_qp_state(state), qp.handle, qp.type, peer);
      if (input_.Rarely()) command.attr_mask = IBV_QP_STATE;
      if (input_.Rarely()) command.attr_mask ^= 1U << input_.Below(32);
      Verbs(IB_USER_VERBS_CMD_MODIFY_QP, command);
    }
  }

  wire::IpAddress ChooseGid() {
    using wire::IpAddress;
    return input_.OneOf({IpAddress::FromV4({239, 0, 0, 1}), IpAddress::FromV4({127, 0, 0, 1}),
                         IpAddress::FromV4({192, 0, 2, 1}), IpAddress::FromV4({}), IpAddress{},
                         IpAddress{}.LoopbackOfFamily(), IpAddress{{0xff, 0x0e, 1}},
                         IpAddress{{0xfe, 0x80, 1}}});
  }

  void UseObject() {
    const uint32_t choice = input_.Below(15);
    const uint32_t handle = Handle();
    if (choice == 0) Verbs(IB_USER_VERBS_CMD_QUERY_DEVICE, uint64_t{});
    if (choice == 1) Verbs(IB_USER_VERBS_EX_CMD_QUERY_DEVICE | kEx, ib_uverbs_ex_query_device{});
    if (choice == 2) Verbs(IB_USER_VERBS_CMD_QUERY_PORT, ib_uverbs_query_port{0, 1});
    if (choice == 3) Verbs(IB_USER_VERBS_CMD_QUERY_QP, ib_uverbs_query_qp{0, handle});
    if (choice == 4) Verbs(IB_USER_VERBS_CMD_QUERY_SRQ, ib_uverbs_query_srq{0, handle});
    if (choice == 5) Verbs(IB_USER_VERBS_CMD_RESIZE_CQ, ib_uverbs_resize_cq{0, handle, Count()});
    if (choice == 6) {
      Verbs(IB_USER_VERBS_EX_CMD_MODIFY_CQ | kEx, ib_uverbs_ex_modify_cq{handle, 1, {1, 1}});
    }
    if (choice == 7) {
      Verbs(IB_USER_VERBS_CMD_MODIFY_SRQ,
            ib_uverbs_modify_srq{handle, input_.Below(5), Count(), Count()});
    }
    if (choice == 8 || choice == 9) {
      ib_uverbs_attach_mcast command{.qp_handle = Recent(side_->qps).handle};
      std::ranges::copy(ChooseGid().bytes, command.gid);
      Verbs(choice == 8 ? IB_USER_VERBS_CMD_ATTACH_MCAST : IB_USER_VERBS_CMD_DETACH_MCAST, command);
    }
    if (choice == 10 && side_->context) ChangePages(handle);
    if (choice == 11) ReregisterRegion(handle);
    if (choice == 12) Verbs(abi::AllocParentDomain::kCode, abi::AllocParentDomain{0, 0, handle});
    if (choice == 13) Verbs(abi::LocateRange::kCode, abi::LocateRange{.pd_handle = handle});
    if (choice == 14) Verbs(abi::EnableTimestamps::kCode, abi::EnableTimestamps{handle});
  }

  void ChangePages(uint32_t handle) {
    using enum abi::Call;
    const auto start = LiveDaemon::MemoryAddress();
    const abi::Call call =
        input_.OneOf({kUnsharePages, kRevokePages, kRestorePages, kAwaitAccesses, kCatchUp});
    const abi::PageRange pages{input_.Near(start), input_.Near(start + 4096)};
    side_->context->Call({.call = call, .argument = handle}, AsBytes(pages));
  }

  void DestroyObject() {
    if (input_.Flag()) {
      Verbs(input_.OneOf({IB_USER_VERBS_CMD_DEALLOC_PD, IB_USER_VERBS_CMD_DEREG_MR,
                          IB_USER_VERBS_CMD_DEALLOC_MW, IB_USER_VERBS_CMD_DESTROY_AH}),
            uint64_t{Handle()});
    } else {
      Verbs(input_.OneOf({IB_USER_VERBS_CMD_DESTROY_QP, IB_USER_VERBS_CMD_DESTROY_CQ,
                          IB_USER_VERBS_CMD_DESTROY_SRQ}),
            ib_uverbs_destroy_qp{0, Handle()});
    }
  }

  sockaddr_in6 ChooseAddress() {
    const uint16_t port = input_.Near(input_.OneOf<uint16_t>({kListenPort, 0}));
    if (!input_.Flag()) return LoopbackAt(port);
    const wire::IpAddress ip = ChooseGid();
    sockaddr_in6 address{AF_INET6, htons(port), 0, std::bit_cast<in6_addr>(ip), input_.Below(3)};
    if (!ip.is_v4() || input_.Rarely()) return address;
    return {AF_INET, htons(port), std::bit_cast<uint32_t>(ip.v4())};
  }

  // Returns the address's size.
  uint16_t ChooseAddress(__kernel_sockaddr_storage& out) {
    const sockaddr_in6 address = input_.Rarely() ? sockaddr_in6{AF_IB} : ChooseAddress();
    std::memcpy(&out, &address, sizeof address);
    return address.sin6_family == AF_INET ? sizeof(sockaddr_in) : sizeof address;
  }

  uint32_t CreateId() {
    const rdma_ucm_create_id command{
        .uid = 1,
        .ps = input_.OneOf<uint16_t>({port_space_, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB}),
        .qp_type = input_.OneOf<uint8_t>({IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_XRC_SEND})};
    return side_->ids.emplace_back(Cm(RDMA_USER_CM_CMD_CREATE_ID, command).As<uint32_t>());
  }

  rdma_ucm_conn_param ChooseParameters() {
    return {.qp_num = Recent((input_.Rarely() ? sides_[0] : *side_).qps).number,
            .private_data_len = input_.Near<uint8_t>(16),
            .responder_resources = input_.Near<uint8_t>(1),
            .initiator_depth = input_.Near<uint8_t>(1),
            .valid = !input_.Flag()};
  }

  void Listen() {
    const uint32_t id = CreateId();
    Cm(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, ChooseAddress(), id});
    Cm(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{id, input_.Below(3)});
  }

  void Connect() {
    const uint32_t id = CreateId();
    Cm(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, ChooseAddress(), id, 1});
    TakeEvent();
    Cm(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{id});
    TakeEvent();
    expects_event_ = Cm(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{ChooseParameters(), id}).ok();
  }

  // Connects the two sides through the CM, and may stop after any step.
  void RunHandshake() {
    Side* const passive = side_;
    Side* const active = &Other();
    const uint32_t skipped_steps = input_.Below(5);
    port_space_ = input_.OneOf<uint16_t>({RDMA_PS_TCP, RDMA_PS_UDP});
    CreatePdCqAndQp();
    Listen();
    side_ = active;
    CreatePdCqAndQp();
    Connect();
    const uint32_t connecting = side_->ids.back();
    port_space_ = RDMA_PS_TCP;
    if (skipped_steps == 4) return;
    side_ = passive;
    TakeEvent();
    if (skipped_steps == 3) return;
    expects_event_ =
        Cm(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{1, ChooseParameters(), side_->ids.back()}).ok();
    if (skipped_steps == 2) return;
    side_ = active;
    TakeEvent();
    if (skipped_steps == 0) Cm(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{.id = connecting});
  }

  // The shim always reads the channel's descriptor before it asks for an event. This may skip that.
  void TakeEvent() {
    if (side_->channel && !input_.Rarely()) {
      ReadWithin(side_->opened_channel.fds.at(0), std::exchange(expects_event_, false) ? 2 : 0);
    }
    const Answer answer = Cm(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{});
    const auto event = answer.As<rdma_ucm_event_resp>();
    if (event.event == kConnectRequest) side_->ids.push_back(event.id);
  }

  void ActOnConnection() {
    const uint32_t choice = input_.Below(4);
    const uint32_t id = Id();
    if (choice == 0) Cm(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{1, ChooseParameters(), id});
    if (choice == 1) Cm(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{id});
    if (choice == 2) Cm(RDMA_USER_CM_CMD_NOTIFY, rdma_ucm_notify{id, IBV_EVENT_COMM_EST});
    if (choice == 3) {
      Cm(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{id, input_.Byte(), input_.Near<uint8_t>(28)});
    }
    expects_event_ = true;
  }

  void PrepareId() {
    const uint32_t choice = input_.Below(10);
    const uint32_t id = Id();
    if (choice == 0) CreateId();
    if (choice == 1) Cm(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, ChooseAddress(), id});
    if (choice == 2) Cm(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{id, input_.Near(0U)});
    if (choice == 3) {
      Cm(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{ChooseAddress(), ChooseAddress(), id, 1});
    }
    if (choice == 4) Cm(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{id});
    if (choice == 5) Cm(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{ChooseParameters(), id});
    if (choice == 6) {
      const rdma_ucm_set_option option{.id = id, .optname = input_.Below(5)};
      std::array<uint8_t, sizeof option + sizeof(int)> with_int{};
      std::ranges::copy(AsBytes(option), with_int.begin());
      with_int[sizeof option] = input_.Byte();
      if (input_.Flag()) return void(Cm(RDMA_USER_CM_CMD_SET_OPTION, with_int));
      Cm(RDMA_USER_CM_CMD_SET_OPTION,
         Input(with_int).Any<std::array<uint8_t, sizeof option + 1>>());
    }
    if (choice == 7) {
      rdma_ucm_bind bind{.id = id};
      bind.addr_size = ChooseAddress(bind.addr);
      Cm(RDMA_USER_CM_CMD_BIND, bind);
    }
    if (choice == 8) {
      rdma_ucm_resolve_addr resolve{.id = id, .timeout_ms = 1};
      if (input_.Flag()) resolve.src_size = ChooseAddress(resolve.src_addr);
      resolve.dst_size = ChooseAddress(resolve.dst_addr);
      Cm(RDMA_USER_CM_CMD_RESOLVE_ADDR, resolve);
    }
    if (choice == 9) SetPath(id);
  }

  void SetPath(uint32_t id) {
    struct {
      rdma_ucm_set_option option;
      ibv_path_data record;
    } command{{.id = id, .level = RDMA_OPTION_IB, .optname = RDMA_OPTION_IB_PATH},
              input_.Any<ibv_path_data>()};
    command.record.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    command.record.path.mtu = input_.Near<uint8_t>(IBV_MTU_256);
    Cm(RDMA_USER_CM_CMD_SET_OPTION, command);
  }

  void UseId() {
    const uint32_t choice = input_.Below(10);
    const uint32_t id = Id();
    if (choice == 0) Cm(RDMA_USER_CM_CMD_QUERY_ROUTE, rdma_ucm_query{0, id});
    if (choice == 1) {
      Cm(RDMA_USER_CM_CMD_INIT_QP_ATTR, rdma_ucm_init_qp_attr{0, id, input_.Below(8)});
    }
    if (choice == 2) Cm(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{0, id});
    if (choice == 3) {
      const uint32_t moved = side_->ids.emplace_back(Recent(Other().ids));
      Cm(RDMA_USER_CM_CMD_MIGRATE_ID, rdma_ucm_migrate_id{0, moved});
    }
    if (choice == 4) Cm(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{0, id});
    if (choice == 5) {
      const rdma_ucm_join_ip_mcast join{0, 1, ChooseAddress(), id};
      const Answer answer = Cm(RDMA_USER_CM_CMD_JOIN_IP_MCAST, join);
      if (answer.ok()) side_->ids.push_back(answer.As<uint32_t>());
    }
    if (choice == 6) {
      rdma_ucm_join_mcast join{.uid = 1, .id = id, .join_flags = input_.OneOf<uint16_t>({0, 1, 2})};
      join.addr_size = ChooseAddress(join.addr);
      const Answer answer = Cm(RDMA_USER_CM_CMD_JOIN_MCAST, join);
      if (answer.ok()) side_->ids.push_back(answer.As<uint32_t>());
    }
    if (choice == 7) Cm(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, input_.Below(5)});
    if (choice == 8) {
      Cm(daemon::ucma::kWriteCmEvent, daemon::ucma::WriteCmEvent{id, 0, input_.Near(kUserEvent)});
    }
    if (choice == 9) {
      const uint32_t code = input_.OneOf({abi::kYieldTcpPort, abi::kRetakeTcpPort});
      Cm(code, abi::TcpPort{ChooseAddress(), input_.Flag()});
    }
  }

  void Close() {
    const uint32_t choice = input_.Below(4);
    if (choice == 0) side_->context.reset();
    if (choice == 1) side_->channel.reset();
    if (choice == 2 && !pipes_.empty()) pipes_.pop_back();
    if (choice == 3) device_ ^= 1;
  }

  // Sends any request, with descriptors of any kind, on a connection in any state.
  void SendArbitraryRequest() {
    const abi::Request request{
        input_.Near(abi::kVersion),
        abi::Call(input_.Below(static_cast<size_t>(abi::Call::kProbePeer) + 2)),
        input_.Near<uint64_t>(input_.Below(4))};
    const UniqueFd pages = MakePages(4096), event = MakeEventFd();
    std::vector<int> fds(input_.Below(abi::kMaxDescriptors + 1));
    for (int& fd : fds) {
      fd = input_.OneOf({LiveDaemon::Get().memory_descriptor(), pages.get(), event.get()});
    }
    std::optional<Client>& client = *input_.OneOf({&raw_client_, &side_->context, &side_->channel});
    if (!raw_client_ || input_.Flag()) raw_client_.emplace();
    if (client) client->Call(request, input_.UpTo(input_.Below(256)), fds);
  }

  // A capture stays on until its connection closes.
  void Report() {
    const abi::Request request{.call = abi::Call::kReport, .argument = 1 + input_.Below(2)};
    Buffer filter;
    Append(filter, AsBytes(datapath::CaptureFilter{.trace = input_.Flag()}));
    Send(report_client_.emplace(), request, filter);
  }

  Input& input_;
  uint64_t device_ = input_.Flag() ? LiveDaemon::kIwarp : LiveDaemon::kRoce;
  std::array<Side, 2> sides_;
  Side* side_ = nullptr;
  std::optional<Client> raw_client_;
  std::optional<Client> report_client_;
  std::vector<UniqueFd> pipes_;
  uint16_t port_space_ = RDMA_PS_TCP;
  bool expects_event_ = false;
};

}  // namespace

void FuzzCommands(Input& input) {
  for (CommandsRun run(input); input.NextStep();) run.Step();
  Client().Call({.call = abi::Call::kClearFaults}, {});
  LiveDaemon::CheckNothingIsLeft();
  static const Buffer zeros(LiveDaemon::kMemorySize);
  EXPECT_TRUE(std::ranges::equal(LiveDaemon::Get().memory(), zeros)) << "a command wrote to memory";
}

}  // namespace verbsd::fuzz
