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
  // This memory is shared with the child, at the same address.
  MutableBytes memory() const { return memory_.bytes(); }
  static uint64_t MemoryAddress() { return reinterpret_cast<uint64_t>(Get().memory().data()); }

  // Checks that the daemon holds no resources. Call it after every client has disconnected.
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

// Returns a memfd that can serve as the shared pages of a memory region (MR).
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
  // Waits until the daemon has closed its end.
  ~Client();

  Answer Call(const abi::Request& request, Bytes body = {}, std::span<const int> fds = {});
  Answer OpenDevice(uint64_t device);
  Answer OpenCm(uint64_t device);

 private:
  UniqueFd socket_;
  bool has_session_ = false;  // Until then, every refusal may give its reason.
};

// These add the command headers that libibverbs and librdmacm write.
Buffer VerbsCommand(uint32_t code, Bytes command);
Buffer CmCommand(uint32_t code, Bytes command);

// Builds the command that moves a QP to `state` from the state before it, with its peer on lo.
ib_uverbs_modify_qp TransitionTo(ibv_qp_state state, uint32_t handle, ibv_qp_type type,
                                 uint32_t peer);
sockaddr_in6 LoopbackAt(uint16_t port);

// Reads and discards data from a pipe. Returns false if none arrives in time.
bool ReadWithin(const UniqueFd& pipe, int milliseconds);

inline constexpr uint32_t kLiveQkey = 0x11;
inline constexpr uint8_t kLoopbackGid = 1;

}  // namespace verbsd::fuzz
