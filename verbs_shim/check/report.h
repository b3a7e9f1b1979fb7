#pragma once

#include <cstdint>

#include "verbs_shim/abi/testing.h"
#include "verbs_shim/core/connection.h"

// The checker of `verbsctl run --check`. It holds a program to what every device promises, which is
// less than this one does. docs/checker.md has its rules.
namespace verbsd::shim {

// Sends a finding to verbsctl, by way of the daemon. The text names the call, the object and the
// remedy.
[[gnu::format(printf, 3, 4)]] void Report(Connection& connection, abi::Finding finding,
                                          const char* format, ...);

// Keeps one object from being reported twice for one kind of finding.
class Findings {
 public:
  bool IsFirst(abi::Finding finding) {
    const uint32_t bit = 1U << static_cast<unsigned>(finding);
    return (made_.fetch_or(bit) & bit) == 0;
  }

 private:
  std::atomic<uint32_t> made_ = 0;
};

// A library's destroy waits, for ever if need be, until as many events have been acknowledged as
// were `reported`. This gives other threads some time for that. It then reports those that are
// missing, and returns a count with which the destroy will go on.
uint32_t AwaitAcknowledgements(Connection& connection, const char* call, const char* object,
                               const char* remedy, const uint32_t& acknowledged, uint32_t reported);

// Does so for rdma_destroy_id. `id` is the address that librdmacm gave as the id's user handle.
uint32_t AwaitCmAcknowledgements(Connection& connection, uint64_t id, uint32_t number,
                                 uint32_t reported);

}  // namespace verbsd::shim
