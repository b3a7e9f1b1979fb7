#pragma once

#include <dlfcn.h>

// For a preloaded library: returns the definition of `name` that its own `wrapper` hides.
template <typename Function>
Function* Next(Function& /*wrapper*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}
