#pragma once

#include <arpa/inet.h>
#include <fcntl.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>

// What the benchmark's own small programs have in common.
namespace verbsd::bench {

inline void Require(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::exit(1);
}

inline double Seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// An IPv4 address in the form that the socket calls take. The port is not RoCE's, which is taken.
class Address {
 public:
  explicit Address(const char* text = "0.0.0.0") : in_{AF_INET, htons(4792), {inet_addr(text)}} {}

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&in_); }
  static constexpr socklen_t kSize = sizeof(sockaddr_in);

 private:
  sockaddr_in in_;
};

inline void SetOption(int socket, int level, int option, int value) {
  Require(setsockopt(socket, level, option, &value, sizeof value) == 0, "setsockopt");
}

inline int OpenMemoryOf(pid_t process) {
  const int memory = open(("/proc/" + std::to_string(process) + "/mem").c_str(), O_RDWR);
  Require(memory >= 0, "opening a process's memory");
  return memory;
}

}  // namespace verbsd::bench
