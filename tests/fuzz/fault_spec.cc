#include <gtest/gtest.h>

#include "config/values.h"
#include "daemon/fault/spec_parser.h"
#include "tests/fuzz/targets.h"

// The input is the SPEC of an injected fault.
namespace verbsd::fuzz {

void FuzzFaultSpec(Input& input) {
  const Bytes text = input.UpTo(SIZE_MAX);
  try {
    const datapath::FaultSpec spec = daemon::ParseFaultSpec({text.begin(), text.end()});
    for (const double chance : {spec.drop, spec.reorder, spec.duplicate, spec.corrupt, spec.ecn}) {
      EXPECT_TRUE(chance >= 0 && chance <= 1);
    }
    for (const Duration time :
         {spec.delay, spec.jitter, spec.after, spec.lasts.value_or(Duration{})}) {
      EXPECT_TRUE(time >= Duration{} && time <= std::chrono::hours(24));
    }
    EXPECT_TRUE(spec.bits_per_second == 0 || spec.bits_per_second >= 1000);
    EXPECT_EQ(spec.kind == datapath::FaultSpec::Kind::kCall, spec.error != 0);
  } catch (const config::BadValue& refusal) {
    EXPECT_STRNE(refusal.what(), "");
  }
}

}  // namespace verbsd::fuzz
