// The least that a short message can take between two hosts of one core each, when a program and a
// daemon share that core.
//
// Usage: bench-bare-relay first|second WAY OWN_ADDRESS PEER_ADDRESS
//
// Each WAY adds to the one before it:
//   sleep   The program rings the daemon and spins on memory. The daemon sleeps when idle.
//   stay    After sending, the daemon spins on its socket for the answer.
//   copy    The daemon reaches the program's buffers through /proc/PID/mem, and sends an ACK behind
//           each message, as RC must without shared pages.
//   events  The program sleeps on a pipe for the send completion, and on another for the receive.
// The first prints the median of half a round trip, in microseconds.

#include <netinet/udp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <string_view>
#include <vector>

#include "tests/bench/program.h"

namespace verbsd::bench {
namespace {

enum class Way : uint8_t { kSleep, kStay, kCopy, kEvents };
constexpr std::array<std::string_view, 4> kWayNames{"sleep", "stay", "copy", "events"};

constexpr long kRounds = 20'000;
constexpr size_t kMessageSize = 40, kAckSize = 20;

class Relay {
 public:
  Relay(Way way, const char* own, const char* peer) : way_(way), peer_(peer) {
    Require(bind(socket_, Address(own).get(), Address::kSize) == 0, "bind");
    for (std::array<int, 2>& ends : pipes_) Require(pipe(ends.data()) == 0, "pipe");
    if (way < Way::kCopy) return;
    SetOption(socket_, IPPROTO_UDP, UDP_SEGMENT, kMessageSize);
    SetOption(socket_, IPPROTO_UDP, UDP_GRO, 1);
  }

  // The daemon's side.
  [[noreturn]] void Serve() {
    alarm(20);
    setpriority(PRIO_PROCESS, 0, -20);
    memory_ = OpenMemoryOf(getppid());
    const int poller = epoll_create1(0);
    for (const int fd : {socket_, doorbell_}) {
      epoll_event event{EPOLLIN | EPOLLET, {.fd = fd}};
      epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event);
    }
    for (long sent = 0;;) {
      epoll_event event{};
      epoll_wait(poller, &event, 1, -1);
      double spin_until = 0;
      if (shared_->posted != sent) {
        Transmit(sent = shared_->posted);
        if (way_ >= Way::kStay) spin_until = Seconds() + 100e-6;
      } else if (event.data.fd != socket_) {
        continue;
      }
      while (!TryReceive() && Seconds() < spin_until) continue;
    }
  }

  // The program's side.
  void Post(long round) const {
    shared_->posted = round;
    eventfd_write(doorbell_, 1);
  }
  void Await(long round) const {
    for (size_t i = 0; way_ == Way::kEvents && i < pipes_.size(); ++i) {
      long event = 0;
      Require(read(pipes_[i][0], &event, sizeof event) > 0, "read");
    }
    while (shared_->placed != round) continue;
  }

 private:
  struct Shared {
    alignas(128) std::atomic<long> posted;
    alignas(128) std::atomic<long> placed;
  };

  void Transmit(long round) {
    const bool copies = way_ >= Way::kCopy;
    Require(!copies || pread(memory_, &packet_[1], sizeof(long), buffer_address()) > 0, "pread");
    packet_[0] = round;
    sendto(socket_, packet_.data(), kMessageSize + (copies ? kAckSize : 0), 0, peer_.get(),
           Address::kSize);
  }

  bool TryReceive() {
    if (recv(socket_, packet_.data(), sizeof packet_, 0) <= 0) return false;
    Require(way_ < Way::kCopy || pwrite(memory_, &packet_[1], sizeof(long), buffer_address()) > 0,
            "pwrite");
    shared_->placed = packet_[0];
    for (size_t i = 0; way_ == Way::kEvents && i < pipes_.size(); ++i) {
      Require(write(pipes_[i][1], packet_.data(), sizeof(long)) > 0, "write");
    }
    return true;
  }

  off_t buffer_address() const { return reinterpret_cast<off_t>(&buffer_); }

  const Way way_;
  Address peer_;
  const int socket_ = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
  const int doorbell_ = eventfd(0, 0);
  std::array<std::array<int, 2>, 2> pipes_{};
  int memory_ = -1;
  Shared* const shared_ = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  long buffer_ = 0;
  std::array<long, 8> packet_{};
};

}  // namespace
}  // namespace verbsd::bench

int main(int count, char** arguments) {
  using namespace verbsd::bench;
  Require(count == 5, "four arguments are needed");
  const bool first = std::string_view(arguments[1]) == "first";
  const auto* way = std::ranges::find(kWayNames, arguments[2]);
  Require(way != kWayNames.end(), "finding the way");
  Relay relay(static_cast<Way>(way - kWayNames.begin()), arguments[3], arguments[4]);
  alarm(20);
  const pid_t daemon = fork();
  if (daemon == 0) relay.Serve();
  std::puts("listening");
  (void)std::fflush(stdout);

  std::vector<double> halves;
  for (long round = 1; round <= kRounds; ++round) {
    const double start = Seconds();
    if (first) relay.Post(round);
    relay.Await(round);
    if (!first) relay.Post(round);
    halves.push_back((Seconds() - start) / 2);
  }
  usleep(20'000);
  kill(daemon, SIGKILL);
  std::ranges::sort(halves);
  if (first) std::printf("%.2f\n", 1e6 * halves[kRounds / 2]);
}
