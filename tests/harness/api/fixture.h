#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include <gmock/gmock.h>

// These tests are an ordinary program of stock libibverbs, run under the shim.
namespace verbsd::api {

inline constexpr int kEveryAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                    IBV_ACCESS_MW_BIND;
inline constexpr uint32_t kQkey = 0x11112222;
inline constexpr size_t kPage = 4096;

// Polls until `condition` holds. Returns false if it does not within a generous time limit.
bool Eventually(const std::function<bool()>& condition);
bool IsReadable(int fd, int timeout_ms);
bool SharesPages();
// Returns the wait status of a forked child that exits with what `body` returns.
int StatusOfChild(const std::function<int()>& body);
// If no completion comes, it fails the test and returns one with IBV_WC_GENERAL_ERR.
ibv_wc NextCompletion(ibv_cq* cq);

// A memory region (MR) and its bytes, which start out pseudo-random.
struct Buffer {
  std::span<uint8_t> bytes;
  ibv_mr* mr = nullptr;

  uint64_t address(size_t offset = 0) const {
    return reinterpret_cast<uint64_t>(bytes.data()) + offset;
  }
  ibv_sge sge(size_t offset, size_t length) const {
    return {address(offset), static_cast<uint32_t>(length), mr->lkey};
  }
  std::vector<uint8_t> copy(size_t offset, size_t length) const {
    return {&bytes[offset], &bytes[offset] + length};
  }
};

struct Endpoint {
  ibv_qp* qp = nullptr;
  ibv_cq* cq = nullptr;  // It serves both the send queue and the receive queue.
};

struct Options {
  ibv_qp_type type = IBV_QPT_RC;
  ibv_cq* cq = nullptr;
  ibv_srq* srq = nullptr;
  uint32_t depth = 64;
  uint64_t send_ops_flags = 0;  // ibv_qp_create_send_ops_flags
  uint8_t timeout = 14;
  uint8_t rnr_retry = 7;
  ibv_mtu mtu = IBV_MTU_1024;
};

// Opens the first device. Tests need not destroy their objects, since ibv_close_device does.
class Verbs : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  static std::span<uint8_t> Map(size_t size);
  Buffer NewBuffer(size_t size, int access = kEveryAccess) const;
  Endpoint NewEndpoint(const Options& options) const;
  ibv_ah_attr AddressOfSelf(uint8_t gid_index = 1) const;
  void MoveToRts(const Endpoint& end, uint32_t remote_qp, const Options& options) const;
  bool is_iwarp() const { return context->device->transport_type == IBV_TRANSPORT_IWARP; }
  // What Do returns if the peer refuses a WRITE. On iWARP it is the status of the READ after it.
  ibv_wc_status denied() const { return is_iwarp() ? IBV_WC_WR_FLUSH_ERR : IBV_WC_REM_ACCESS_ERR; }
  // Creates the QPs `a` and `b`, and connects them to each other.
  void Connect(const Options& options = {}) { Connect(options, options); }
  void Connect(const Options& for_a, const Options& for_b);

  static int PostReceive(const Endpoint& end, std::vector<ibv_sge> sges, uint64_t wr_id = 0);
  static int Post(const Endpoint& end, ibv_send_wr wr, std::vector<ibv_sge> sges);
  // Posts a signalled WR on `a`, waits until the peer has executed it, and returns its status.
  ibv_wc_status Do(ibv_send_wr wr, std::vector<ibv_sge> sges) const;
  static ibv_send_wr Rdma(ibv_wr_opcode opcode, uint64_t address, uint32_t rkey);
  static ibv_qp_state StateOf(const Endpoint& end);
  static int MoveTo(const Endpoint& end, ibv_qp_state state);
  // Reads and acknowledges an asynchronous event. Returns nothing if none comes.
  std::optional<ibv_event_type> NextEvent(int timeout_ms = 10'000) const;

  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
  Buffer local, remote;
  Endpoint a, b;
  rdma_cm_id* id_of_a = nullptr;  // Only iWARP has one.

 private:
  void ConnectThroughCm();
};

}  // namespace verbsd::api
