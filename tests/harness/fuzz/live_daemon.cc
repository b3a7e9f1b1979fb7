#include "tests/harness/fuzz/live_daemon.h"

#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <future>

#include <gtest/gtest.h>

#include "daemon/daemon.h"
#include "datapath/os/log.h"
#include "verbs_shim/abi/messages.h"
#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/socket.h"

namespace verbsd::fuzz {
namespace {

// In a user namespace the fuzzer needs no privilege, and workers cannot raise their priority.
void EnterOwnNetwork() {
  const uid_t uid = geteuid();
  const gid_t gid = getegid();
  if (unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0) {
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << absl::StrCat("0 ", uid, " 1");
    std::ofstream("/proc/self/gid_map") << absl::StrCat("0 ", gid, " 1");
  } else {
    CheckCall(unshare(CLONE_NEWNET), "making a network namespace, which needs root here");
  }
  const UniqueFd any(CheckCall(socket(AF_INET, SOCK_DGRAM, 0), "bringing lo up"));
  ifreq request{.ifr_ifrn = {"lo"}, .ifr_ifru = {.ifru_flags = IFF_UP}};
  CheckCall(ioctl(any.get(), SIOCSIFFLAGS, &request), "bringing lo up");
}

// The child sleeps until it is killed, so writes to its memory are harmless.
pid_t ForkSleeper() {
  const pid_t parent = getpid();
  const pid_t child = CheckCall(fork(), "forking");
  if (child != 0) return child;
  sigset_t all;
  sigfillset(&all);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent) sigsuspend(&all);
  _exit(0);
}

config::Settings LiveSettings() {
  using enum config::Transport;
  return {
      .devices = {{"lo", config::LinkKind::kNone, kRoce}, {"lo", config::LinkKind::kNone, kIwarp}},
      .workers = 2,
      .poll_context = config::PollContext::kInterrupt,
      .metrics = {.lifespan = std::chrono::hours(1)}};
}

void ServeUntilSignalled(const std::filesystem::path& dir, int signals, std::promise<void>& ready) {
  sigset_t libfuzzers;
  sigemptyset(&libfuzzers);
  for (const int signal : {SIGALRM, SIGINT, SIGTERM}) sigaddset(&libfuzzers, signal);
  pthread_sigmask(SIG_BLOCK, &libfuzzers, nullptr);
  const auto served = std::make_unique<daemon::Daemon>(LiveSettings(), LiveSettings, dir, signals);
  ready.set_value();
  served->Run();
}

}  // namespace

LiveDaemon& LiveDaemon::Get() {
  static LiveDaemon only;
  return only;
}

LiveDaemon::LiveDaemon() : memory_(MakePages(kMemorySize).get(), kMemorySize) {
  EnterOwnNetwork();
  child_ = ForkSleeper();
  memory_descriptor_ = UniqueFd(CheckCall(
      open(absl::StrCat("/proc/", child_, "/mem").c_str(), O_RDWR), "opening the child's memory"));
  std::string name = std::filesystem::temp_directory_path() / "verbsd-fuzz-XXXXXX";
  CheckCall(mkdtemp(name.data()) == nullptr ? -1 : 0, "making a runtime directory");
  dir_ = name;

  (void)std::signal(SIGPIPE, SIG_IGN);
  SetLogThreshold(LOG_ERR);
  std::array<int, 2> ends{};
  CheckCall(pipe(ends.data()), "making a stand-in for a signalfd");
  signals_ = UniqueFd(ends[1]);
  std::promise<void> promise;
  const std::future<void> ready = promise.get_future();
  thread_ = std::thread([this, from = UniqueFd(ends[0]), promise = std::move(promise)]() mutable {
    ServeUntilSignalled(dir_, from.get(), promise);
  });
  ready.wait();
}

LiveDaemon::~LiveDaemon() {
  const signalfd_siginfo stop{.ssi_signo = SIGTERM};
  if (write(signals_.get(), &stop, sizeof stop) < 0) std::abort();
  thread_.join();
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
  std::error_code ignored;
  std::filesystem::remove_all(dir_, ignored);
}

void LiveDaemon::CheckNothingIsLeft() {
  Client reader;
  const Answer answer = reader.Call(
      {.call = abi::Call::kReport, .argument = static_cast<uint64_t>(abi::Topic::kOverview)});
  ASSERT_EQ(answer.fds.size(), 1);
  std::array<char, 8192> start{};
  ASSERT_GT(pread(answer.fds[0].get(), start.data(), start.size() - 1, 0), 0);
  const std::string_view report = start.data();
  size_t at = report.find(R"("limits":)");
  for (const config::ResourceInfo& resource : config::kResources) {
    at = report.find(R"("used":)", at + 1);
    if (resource.name == std::string_view("clients")) continue;  // The query is a client.
    EXPECT_TRUE(report.substr(at).starts_with(R"("used":0,)")) << resource.name << " are left";
  }
}

UniqueFd MakePages(size_t size, bool sealed) {
  UniqueFd file(CheckCall(memfd_create("pages", MFD_ALLOW_SEALING), "making pages"));
  CheckCall(ftruncate(file.get(), static_cast<off_t>(size)), "sizing pages");
  if (sealed) CheckCall(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), "sealing pages");
  return file;
}

Client::Client()
    : socket_(CheckCall(abi::Connect(LiveDaemon::Get().dir().c_str()), "connecting")) {}

Client::~Client() {
  shutdown(socket_.get(), SHUT_WR);
  char byte = 0;
  while (read(socket_.get(), &byte, 1) < 0 && errno == EINTR) continue;
}

Answer Client::Call(const abi::Request& request, Bytes body, std::span<const int> fds) {
  EXPECT_TRUE(abi::SendMessage(socket_.get(), request, body, fds));
  Answer answer{.body = Buffer(abi::kMaxBody)};
  abi::Descriptors received;
  const ssize_t size = abi::ReceiveMessage(socket_.get(), answer.reply, answer.body, received);
  EXPECT_GE(size, 0) << "a request got no answer";
  answer.body.resize(size);
  for (size_t i = 0; i < received.count; ++i) answer.fds.emplace_back(received.fds[i]);
  const bool may_have_body = answer.ok() || daemon::IsShortage(answer.reply.error) || !has_session_;
  EXPECT_TRUE((may_have_body || size == 0) && (answer.ok() || received.count == 0))
      << "a refusal gave something";
  constexpr std::array kSessionless{abi::Call::kLease, abi::Call::kAddFault,
                                    abi::Call::kClearFaults};
  has_session_ |= answer.ok() && std::ranges::count(kSessionless, request.call) == 0;
  return answer;
}

Answer Client::OpenDevice(uint64_t device) {
  return Call({.call = abi::Call::kOpenDevice, .argument = device}, {},
              std::array{LiveDaemon::Get().memory_descriptor()});
}

Answer Client::OpenCm(uint64_t device) {
  const std::string_view visible = device == LiveDaemon::kIwarp ? "iwarp_lo" : "";
  return Call({.call = abi::Call::kOpenCm}, Buffer(visible.begin(), visible.end()));
}

Buffer VerbsCommand(uint32_t code, Bytes command) {
  const bool extended = (code & IB_USER_VERBS_CMD_FLAG_EXTENDED) != 0;
  const size_t words =
      extended ? command.size() / 8 : (sizeof(ib_uverbs_cmd_hdr) + command.size()) / 4;
  Buffer bytes;
  Append(bytes, AsBytes(ib_uverbs_cmd_hdr{code, static_cast<uint16_t>(words), 64}));
  if (extended) Append(bytes, AsBytes(ib_uverbs_ex_cmd_hdr{}));
  Append(bytes, command);
  return bytes;
}

Buffer CmCommand(uint32_t code, Bytes command) {
  Buffer bytes;
  Append(bytes, AsBytes(rdma_ucm_cmd_hdr{code, static_cast<uint16_t>(command.size())}));
  Append(bytes, command);
  return bytes;
}

ib_uverbs_modify_qp TransitionTo(ibv_qp_state state, uint32_t handle, ibv_qp_type type,
                                 uint32_t peer) {
  const auto by_type = [&](unsigned all, unsigned ud, unsigned connected, unsigned rc) {
    return IBV_QP_STATE | all | (type == IBV_QPT_UD ? ud : connected) |
           (type != IBV_QPT_UC && type != IBV_QPT_UD ? rc : 0);
  };
  unsigned mask = IBV_QP_STATE;
  if (state == IBV_QPS_INIT) {
    mask = by_type(IBV_QP_PKEY_INDEX | IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_ACCESS_FLAGS, 0);
  } else if (state == IBV_QPS_RTR) {
    mask = by_type(0, 0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
                   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  } else if (state == IBV_QPS_RTS) {
    mask = by_type(IBV_QP_SQ_PSN, 0, 0,
                   IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  }
  return {.dest = {.dgid = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1},
                   .sgid_index = kLoopbackGid,
                   .hop_limit = 1,
                   .is_global = 1,
                   .port_num = 1},
          .qp_handle = handle,
          .attr_mask = mask,
          .qkey = kLiveQkey,
          .dest_qp_num = peer,
          .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                             IBV_ACCESS_REMOTE_ATOMIC | verbs::kAccessFlushGlobal,
          .qp_state = static_cast<uint8_t>(state),
          .path_mtu = IBV_MTU_1024,
          .max_rd_atomic = 2,
          .max_dest_rd_atomic = 2,
          .min_rnr_timer = 1,
          .port_num = 1,
          .timeout = 8,
          .retry_cnt = 1,
          .rnr_retry = 1};
}

sockaddr_in6 LoopbackAt(uint16_t port) {
  const sockaddr_in v4{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  return Input(AsBytes(v4)).Any<sockaddr_in6>();
}

bool ReadWithin(const UniqueFd& pipe, int milliseconds) {
  pollfd wanted{pipe.get(), POLLIN};
  int ready = 0;
  while ((ready = poll(&wanted, 1, milliseconds)) < 0 && errno == EINTR) continue;
  std::array<uint8_t, 256> records;
  return ready > 0 && read(pipe.get(), records.data(), records.size()) > 0;
}

}  // namespace verbsd::fuzz
