#pragma once

#include "verbs_shim/abi/runtime_dir.h"

// What the shim knows about the process that it is in.
namespace verbsd::shim {

void OpenMemoryDescriptor();
// This process's /proc/self/mem, or -1 and errno.
int MemoryDescriptor();
// Reads through that. Returns an errno, which is EIO if nothing is mapped there.
int ReadOwnMemory(uint64_t address, void* out, size_t size);

// Goes up in a forked child. What was made in an earlier generation is the parent's.
extern constinit unsigned generation;
void ResetProcessInChild();

abi::DirName RuntimeDir();

// Whether VERBSD_DEVICES lets this process see the device whose sysfs entry is `name` in `dir`.
bool IsEntryVisible(int dir, const char* name);

// One line on standard error, the first time only: libraries retry.
[[gnu::format(printf, 1, 2)]] void ComplainOnce(const char* format, ...);

}  // namespace verbsd::shim
