#pragma once

#include <cstdint>
#include <span>

#include "verbs_shim/abi/runtime_dir.h"

// The shim's process-wide state.
namespace verbsd::shim {

void OpenMemoryDescriptor();
// Returns a descriptor of /proc/self/mem, reopened if need be, or -1 and errno.
int MemoryDescriptor();
// Reads through /proc/self/mem, so it cannot fault. Returns an errno: EIO for an unmapped address.
int ReadOwnMemory(uint64_t address, void* out, size_t size);

// A forked child increments this. An object from an earlier generation belongs to the parent.
extern constinit unsigned fork_generation;
void ResetProcessInChild();

bool HasOtherThreads();

abi::DirName RuntimeDir();
// Returns VERBSD_DEVICES, as the body of a request.
std::span<const uint8_t> VisibleDevices();
// Returns the secret number of the `verbsctl run` that is testing the process, or zero.
uint64_t RunNumber();
// Keeps a private daemon alive for as long as this process, or a child that it forks, lives.
void HoldLease();

// Prints a line on standard error. Only the process's first call does, since libraries retry.
[[gnu::format(printf, 1, 2)]] void WarnOnce(const char* format, ...);

}  // namespace verbsd::shim
