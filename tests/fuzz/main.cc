#include <cstdio>
#include <cstdlib>
#include <string_view>

#include <gtest/gtest.h>

#include "tests/fuzz/targets.h"
#include "tests/harness/fuzz/live_daemon.h"

// One program holds every target, since compiling costs more than replaying the corpus. libFuzzer
// ignores flags that start with two dashes, such as --target.
namespace verbsd::fuzz {
namespace {

struct Target {
  std::string_view flag;
  void (*run)(Input&);
  bool needs_daemon = false;
};

constexpr auto kTargets = std::to_array<Target>({
    {"--target=commands", FuzzCommands, true},
    {"--target=fault_spec", FuzzFaultSpec},
    {"--target=mad", FuzzMad},
    {"--target=memory_map", FuzzMemoryMap},
    {"--target=mpa", FuzzMpa},
    {"--target=netlink", FuzzNetlink, true},
    {"--target=port_mapper", FuzzPortMapper},
    {"--target=roce", FuzzRoce},
    {"--target=tcp", FuzzTcp},
    {"--target=work_requests", FuzzWorkRequests, true},
});

const Target* chosen_target = nullptr;

class AbortOnFailure final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::abort();
  }
};

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::string_view flag = *argc > 1 ? (*argv)[1] : "";
  chosen_target = std::ranges::find(kTargets, flag, &Target::flag);
  if (chosen_target == kTargets.end()) {
    std::fputs("Usage: fuzzer --target=NAME [LIBFUZZER_FLAG...] [DIRECTORY... | FILE...]\n",
               stderr);
    std::exit(2);
  }
  testing::UnitTest::GetInstance()->listeners().Append(new AbortOnFailure);
  // A process can enter a user namespace only before it has threads, and libFuzzer starts one.
  if (chosen_target->needs_daemon) LiveDaemon::Get();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Input input({data, size});
  chosen_target->run(input);
  return 0;
}

}  // namespace verbsd::fuzz
