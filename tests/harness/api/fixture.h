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

// Waits, generously, for something that should happen.
bool Eventually(const std::function<bool()>& condition);
bool IsReadable(int fd, int timeout_ms);
bool SharesPages();
// The wait status of a forked child that exits with what `body` returns.
int StatusOfChild(const std::function<int()>& body);
// A status of IBV_WC_GENERAL_ERR if none comes.
ibv_wc NextCompletion(ibv_cq* cq);

// Registered memory, filled with a pattern of its own.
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

struct End {
  ibv_qp* qp = nullptr;
  ibv_cq* cq = nullptr;  // For both queues.
};

struct Options {
  ibv_qp_type type = IBV_QPT_RC;
  ibv_cq* cq = nullptr;
  ibv_srq* srq = nullptr;
  uint32_t depth = 64;
  uint64_t builders = 0;  // ibv_qp_create_send_ops_flags
  uint8_t rnr_retry = 7;
  ibv_mtu mtu = IBV_MTU_1024;
};

// Makes things, and leaves it to ibv_close_device to clear them away.
class Verbs : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  static std::span<uint8_t> Map(size_t size);
  Buffer NewBuffer(size_t size, int access = kEveryAccess) const;
  End NewEnd(const Options& options) const;
  ibv_ah_attr AddressOfSelf(uint8_t gid_index = 1) const;
  void BringUp(const End& end, uint32_t remote_qp, const Options& options) const;
  bool is_iwarp() const { return context->device->transport_type == IBV_TRANSPORT_IWARP; }
  // What Do gives when the peer refuses a WRITE. On iWARP that has completed by then.
  ibv_wc_status denied() const { return is_iwarp() ? IBV_WC_WR_FLUSH_ERR : IBV_WC_REM_ACCESS_ERR; }
  // Makes `a` and `b`, connected to each other.
  void Connect(const Options& options = {}) { Connect(options, options); }
  void Connect(const Options& for_a, const Options& for_b);

  static int PostReceive(const End& end, std::vector<ibv_sge> sges, uint64_t wr_id = 0);
  static int Post(const End& end, ibv_send_wr wr, std::vector<ibv_sge> sges);
  // Posts a signalled request on `a`, and waits until the peer has carried it out.
  ibv_wc_status Do(ibv_send_wr wr, std::vector<ibv_sge> sges) const;
  static ibv_send_wr Rdma(ibv_wr_opcode opcode, uint64_t address, uint32_t rkey);
  static ibv_qp_state StateOf(const End& end);
  static int MoveTo(const End& end, ibv_qp_state state);
  // Acknowledged already. Empty if none comes.
  std::optional<ibv_event_type> NextEvent(int timeout_ms = 10'000) const;

  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
  Buffer local, remote;
  End a, b;
  rdma_cm_id* id_of_a = nullptr;  // On iWARP.

 private:
  void ConnectThroughCm();
};

}  // namespace verbsd::api
