#include "datapath/link/xdp/xdp_socket.h"

#include <thread>

#include <absl/strings/str_cat.h>

#include "datapath/eal/mbuf.h"
#include "datapath/link/drop_in.h"
#include "datapath/os/posix.h"

namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kFrameSize = 4096;
constexpr uint32_t kRingSize = 1024;

// The kernel frees a queue a little after its last socket closes, as when a daemon is killed.
constexpr Duration kReleaseTime = 3s;

// In copy mode, the kernel sends at most this many frames in one system call.
constexpr uint32_t kFramesPerKick = 32;

}  // namespace

XdpSocket::XdpSocket(const Link::Netdev& netdev, uint32_t queue, bool transmits) {
  const uint32_t frames = transmits ? 2 * kRingSize : kRingSize;
  memory_.reset(static_cast<uint8_t*>(std::aligned_alloc(getpagesize(), frames * kFrameSize)));
  if (!memory_) throw std::bad_alloc();
  int error = TryBind(netdev, queue, frames);
  for (const Time deadline = Now() + kReleaseTime; error == EBUSY && Now() < deadline;) {
    std::this_thread::sleep_for(20ms);
    error = TryBind(netdev, queue, frames);
  }
  if (error != 0) {
    const std::string remedy =
        error == EPERM     ? "link af_xdp needs root or CAP_NET_RAW" + NameDropIn("af_xdp")
        : error == ENOBUFS ? "allow 8 MiB of locked memory a queue (ulimit -l, or CAP_IPC_LOCK)"
        : error == EBUSY   ? "stop the other program that has it"
                           : absl::StrCat("use fewer (`ethtool -L ", netdev.name, " combined N`)");
    throw std::system_error(
        error, std::generic_category(),
        absl::StrCat("cannot bind AF_XDP to queue ", queue, " of ", netdev.name, ": ", remedy));
  }

  SetBufferSize(fd(), SO_SNDBUF, kRingSize * kFrameSize);
  uint32_t slot = 0;
  xsk_ring_prod__reserve(&fill_, kRingSize, &slot);
  for (uint64_t i = 0; i < kRingSize; ++i) {
    *xsk_ring_prod__fill_addr(&fill_, slot++) = i * kFrameSize;
  }
  xsk_ring_prod__submit(&fill_, kRingSize);
  for (uint64_t i = kRingSize; i < frames; ++i) free_.push_back(i * kFrameSize);
}

// Returns zero or an errno. The kernel uses zero-copy mode if the driver has it, or else copies.
int XdpSocket::TryBind(const Link::Netdev& netdev, uint32_t queue, uint32_t frames) {
  umem_.reset();
  const xsk_umem_config umem_config{
      .fill_size = kRingSize, .comp_size = kRingSize, .frame_size = kFrameSize};
  xsk_umem* umem = nullptr;
  int result = xsk_umem__create(&umem, memory_.get(), frames * kFrameSize, &fill_, &completion_,
                                &umem_config);
  if (result != 0) return -result;
  umem_.reset(umem);

  const xsk_socket_config options{.rx_size = kRingSize,
                                  .tx_size = kRingSize,
                                  .libxdp_flags = XSK_LIBXDP_FLAGS__INHIBIT_PROG_LOAD,
                                  .bind_flags = XDP_USE_NEED_WAKEUP};
  xsk_socket* socket = nullptr;
  result = xsk_socket__create(&socket, netdev.name.c_str(), queue, umem, &receive_, &transmit_,
                              &options);
  if (result == 0) socket_.reset(socket);
  return -result;
}

bool XdpSocket::Receive(absl::FunctionRef<void(std::span<const EthernetQueue::Frame>)> deliver) {
  uint32_t slot = 0;
  const uint32_t count = xsk_ring_cons__peek(&receive_, kBurst, &slot);
  if (count == 0) return false;
  // The fill ring has room for every receive frame, so this reservation cannot fail.
  uint32_t fill_slot = 0;
  xsk_ring_prod__reserve(&fill_, count, &fill_slot);
  std::array<EthernetQueue::Frame, kBurst> frames;
  for (uint32_t i = 0; i < count; ++i) {
    const xdp_desc frame = *xsk_ring_cons__rx_desc(&receive_, slot++);
    frames[i].bytes = {memory_.get() + frame.addr, frame.len};
    *xsk_ring_prod__fill_addr(&fill_, fill_slot++) = frame.addr - frame.addr % kFrameSize;
  }
  deliver(std::span(frames).first(count));
  xsk_ring_cons__release(&receive_, count);
  xsk_ring_prod__submit(&fill_, count);
  if (xsk_ring_prod__needs_wakeup(&fill_)) recv(fd(), nullptr, 0, MSG_DONTWAIT);
  return true;
}

void XdpSocket::ReclaimSentFrames() {
  uint32_t slot = 0;
  const uint32_t count = xsk_ring_cons__peek(&completion_, kRingSize, &slot);
  for (uint32_t i = 0; i < count; ++i) {
    free_.push_back(*xsk_ring_cons__comp_addr(&completion_, slot++));
  }
  xsk_ring_cons__release(&completion_, count);
}

size_t XdpSocket::Transmit(std::span<rte_mbuf*> frames) {
  ReclaimSentFrames();
  uint32_t slot = 0;
  const uint32_t count = xsk_ring_prod__reserve(
      &transmit_, static_cast<uint32_t>(std::min(frames.size(), free_.size())), &slot);
  for (rte_mbuf* frame : frames.first(count)) {
    const Bytes bytes = BytesOf(frame);
    std::memcpy(memory_.get() + free_.back(), bytes.data(), bytes.size());
    *xsk_ring_prod__tx_desc(&transmit_, slot++) = {.addr = free_.back(), .len = frame->data_len};
    free_.pop_back();
  }
  xsk_ring_prod__submit(&transmit_, count);
  TryFinishTransmit();
  return count;
}

bool XdpSocket::TryFinishTransmit() {
  const auto waiting = [&] { return kRingSize - xsk_prod_nb_free(&transmit_, kRingSize); };
  for (uint32_t kicks = (waiting() + kFramesPerKick - 1) / kFramesPerKick; kicks > 0; --kicks) {
    if (!xsk_ring_prod__needs_wakeup(&transmit_)) break;
    // While the interface is down the frames stay in the ring, but must not keep the worker awake.
    const ssize_t result = send(fd(), nullptr, 0, MSG_DONTWAIT);
    if (result < 0 && (errno == ENETDOWN || errno == ENXIO)) return true;
  }
  return waiting() == 0;
}

uint64_t XdpSocket::TakeOverruns() {
  xdp_statistics statistics{};
  socklen_t size = sizeof statistics;
  if (getsockopt(fd(), SOL_XDP, XDP_STATISTICS, &statistics, &size) != 0) return 0;
  const uint64_t total = statistics.rx_dropped + statistics.rx_ring_full;
  return total - std::exchange(overruns_, total);
}

}  // namespace verbsd::datapath
