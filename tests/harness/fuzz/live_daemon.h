#pragma once

#include <netinet/in.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>

#include <filesystem>
#include <thread>

#include "datapath/os/posix.h"
#include "tests/harness/fuzz/input.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::fuzz {

// A daemon on threads of this process, in a network namespace that has only lo. It lasts from one
// input to the next, since DPDK starts only once.
class LiveDaemon {
 public:
  static constexpr uint64_t kRoce = 0, kIwarp = 1;
  static constexpr size_t kMemorySize = 64 << 10;

  static LiveDaemon& Get();
  ~LiveDaemon();

  const std::filesystem::path& dir() const { return dir_; }
  // The memory descriptor is a sleeping child's, so no input can reach the fuzzer's own memory.
  int memory_descriptor() const { return memory_descriptor_.get(); }
  // What the child shares with this process, at the same address.
  MutableBytes memory() const { return memory_.bytes(); }

  // For when every client has gone.
  static void CheckNothingIsLeft();

 private:
  LiveDaemon();

  Mapping memory_;
  pid_t child_ = 0;
  UniqueFd memory_descriptor_;
  std::filesystem::path dir_;
  UniqueFd signals_;
  std::thread thread_;
};

// A memfd that can stand for a region's shared pages.
UniqueFd MakePages(size_t size, bool sealed = true);

struct Answer {
  template <Plain T>
  T As() const {
    return Input(body).Any<T>();
  }
  bool ok() const { return reply.error == 0; }

  abi::Reply reply;
  Buffer body;
  std::vector<UniqueFd> fds;
};

// One connection to the control socket, without the shim.
class Client {
 public:
  Client();
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  // Waits until the daemon has closed its end.
  ~Client();

  Answer Call(const abi::Request& request, Bytes body = {}, std::span<const int> fds = {});
  Answer OpenDevice(uint64_t device);

 private:
  UniqueFd socket_;
};

// Commands as the libraries write them.
Buffer VerbsCommand(uint32_t code, Bytes command);
Buffer CmCommand(uint32_t code, Bytes command);

// Takes a QP from the state before to `state`, which is INIT, RTR or RTS, with its peer on lo.
ib_uverbs_modify_qp StepTo(ibv_qp_state state, uint32_t handle, ibv_qp_type type, uint32_t peer);
sockaddr_in6 LoopbackAt(uint16_t port);

// Reads what a pipe has, if anything comes within that time.
bool ReadWithin(const UniqueFd& pipe, int milliseconds);

inline constexpr uint32_t kLiveQkey = 0x11;
inline constexpr uint8_t kLoopbackGid = 1;

}  // namespace verbsd::fuzz
