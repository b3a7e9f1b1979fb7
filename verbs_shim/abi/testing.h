#pragma once

#include <array>
#include <cstdint>

// What verbsctl, the daemon and the shim share for the options of `verbsctl run` that test a
// program.
namespace verbsd::abi {

// It holds the secret number of the run that a process belongs to, in hexadecimal.
inline constexpr const char* kRunVariable = "VERBSD_RUN";

// The kinds of misuse that `--check` reports. A note is shown with them, and fails no run.
enum class Finding : uint8_t {
  kBuffer,
  kReceive,
  kUnsignalled,
  kMemlock,
  kCq,
  kEvents,
  kCapacity,
  kKey,
  kAttributes,
  kNote,
};
inline constexpr std::array kFindingNames{"buffer",     "receive", "unsignalled", "memlock",
                                          "cq",         "events",  "capacity",    "key",
                                          "attributes", "note"};

struct RunOptions {
  uint32_t checks = 0;
  uint32_t ignored = 0;  // It has a bit for each Finding.
};

struct RunResult {
  uint64_t findings = 0;
  uint64_t has_traffic = 0;
};

// The verbs that the shim serves with no command. It asks the daemon only while a fault names one.
enum class FastCall : uint8_t { kPostSend, kPostRecv, kPostSrqRecv, kPollCq, kReqNotifyCq };
inline constexpr std::array kFastCallNames{"ibv_post_send", "ibv_post_recv", "ibv_post_srq_recv",
                                           "ibv_poll_cq", "ibv_req_notify_cq"};

}  // namespace verbsd::abi
