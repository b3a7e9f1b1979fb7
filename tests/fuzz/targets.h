#pragma once

#include "tests/harness/fuzz/input.h"

// Each function runs one input against its target. A failed EXPECT aborts the process.
namespace verbsd::fuzz {

void FuzzCommands(Input& input);
void FuzzFaultSpec(Input& input);
void FuzzMad(Input& input);
void FuzzMemoryMap(Input& input);
void FuzzMpa(Input& input);
void FuzzNetlink(Input& input);
void FuzzPortMapper(Input& input);
void FuzzRoce(Input& input);
void FuzzTcp(Input& input);
void FuzzWorkRequests(Input& input);

}  // namespace verbsd::fuzz
