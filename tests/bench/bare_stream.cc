// The least that RoCE-shaped traffic over kernel UDP can cost, with one core at each end: fetch the
// payload, build each packet, take its CRC and send a GSO burst, and at the receiver the reverse.
//
// Usage: bench-bare-stream send|receive WAY PAYLOAD_BYTES RECEIVER_ADDRESS
//
// WAY is how another process's memory is reached:
//   descriptor  /proc/PID/mem, with one call a burst
//   each        the same, but the receiver makes one call a packet, as for scattered short WRITEs
//   mapped      plain loads and stores
// The receiver prints packets a second.

#include <isa-l/crc.h>
#include <netinet/udp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <string_view>

#include "tests/bench/program.h"

namespace verbsd::bench {
namespace {

constexpr size_t kBth = 12, kIcrc = 4;
constexpr double kSeconds = 2;

alignas(4096) std::array<uint8_t, 1 << 16> application, staging, wire;

class Stream {
 public:
  Stream(std::string_view way, size_t size, const char* receiver, pid_t owner)
      : each_(way == "each"),
        mapped_(way == "mapped"),
        size_(size),
        receiver_(receiver),
        memory_(OpenMemoryOf(owner)) {
    for (const int option : {SO_RCVBUFFORCE, SO_SNDBUFFORCE}) {
      SetOption(socket_, SOL_SOCKET, option, 8 << 20);
    }
  }

  void Send() {
    // The window, in bursts, is 1 MiB of bulk data or perftest's 128 short messages.
    const long window = is_bulk() ? 16 : 2;
    SetOption(socket_, IPPROTO_UDP, UDP_SEGMENT, static_cast<int>(segment_));
    long sent = 0, acked = 0;
    for (const double end = Seconds() + kSeconds; Seconds() < end;) {
      if (sent - acked >= window) {
        recv(socket_, &acked, sizeof acked, MSG_DONTWAIT);
        continue;
      }
      Require(mapped_ || pread(memory_, staging.data(), count_ * size_, At(0)) > 0, "pread");
      for (size_t i = 0; i < count_; ++i) {
        std::memcpy(Payload(i), local() + i * size_, size_);
        const uint32_t crc = CrcOf(i);
        std::memcpy(Payload(i) + size_, &crc, kIcrc);
      }
      Require(
          sendto(socket_, wire.data(), count_ * segment_, 0, receiver_.get(), Address::kSize) > 0,
          "sendto");
      ++sent;
    }
  }

  void Receive() {
    SetOption(socket_, IPPROTO_UDP, UDP_GRO, 1);
    Require(bind(socket_, receiver_.get(), Address::kSize) == 0, "bind");
    std::puts("listening");
    (void)std::fflush(stdout);
    long bursts = 0;
    double first = 0, last = Seconds() + 10;
    for (Address sender; Seconds() < last + 0.2;) {
      socklen_t length = Address::kSize;
      if (recvfrom(socket_, wire.data(), wire.size(), MSG_DONTWAIT, sender.get(), &length) !=
          static_cast<ssize_t>(count_ * segment_)) {
        continue;
      }
      Place();
      last = Seconds();
      if (bursts++ == 0) first = last;
      if (!is_bulk() || bursts % 4 == 0) {
        sendto(socket_, &bursts, sizeof bursts, 0, sender.get(), length);
      }
    }
    std::printf("%.0f\n", static_cast<double>(bursts * count_) / (last - first));
  }

 private:
  void Place() const {
    for (size_t i = 0; i < count_; ++i) {
      const uint32_t crc = CrcOf(i);
      Require(std::memcmp(Payload(i) + size_, &crc, kIcrc) == 0, "checking a CRC");
      if (each_) {
        Require(pwrite(memory_, Payload(i), size_, At(i * 64)) > 0, "pwrite");
      } else {
        std::memcpy(local() + i * size_, Payload(i), size_);
      }
    }
    Require(mapped_ || each_ || pwrite(memory_, staging.data(), count_ * size_, At(0)) > 0,
            "pwrite");
  }

  uint32_t CrcOf(size_t packet) const {
    static constexpr std::array<uint8_t, 48> kHeaders{};
    return crc32_gzip_refl(crc32_gzip_refl(0, kHeaders.data(), kHeaders.size()), Payload(packet),
                           size_);
  }

  bool is_bulk() const { return size_ >= 1024; }
  uint8_t* local() const { return mapped_ ? application.data() : staging.data(); }
  uint8_t* Payload(size_t packet) const { return &wire[packet * segment_ + kBth]; }
  static off_t At(size_t offset) { return reinterpret_cast<off_t>(&application[offset]); }

  const bool each_;
  const bool mapped_;
  const size_t size_;
  const size_t segment_ = kBth + size_ + kIcrc;
  const size_t count_ = std::min<size_t>(65'400 / segment_, 64);
  Address receiver_;
  const int memory_;
  const int socket_ = socket(AF_INET, SOCK_DGRAM, 0);
};

}  // namespace
}  // namespace verbsd::bench

int main(int count, char** arguments) {
  using namespace verbsd::bench;
  Require(count == 5, "four arguments are needed");
  application.fill(1);
  const pid_t owner = fork();
  if (owner == 0) {
    application.fill(2);
    alarm(20);
    return pause();
  }
  Stream stream(arguments[2], std::strtoul(arguments[3], nullptr, 10), arguments[4], owner);
  std::string_view(arguments[1]) == "send" ? stream.Send() : stream.Receive();
  kill(owner, SIGKILL);
}
