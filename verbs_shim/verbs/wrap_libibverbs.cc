#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <bit>

#include "verbs_shim/verbs/device.h"

// The two functions of libibverbs that the shim wraps. Each has libibverbs' own symbol version, but
// not as the default, so that dlsym does not take the shim for that library.
namespace verbsd::shim {
namespace {

// Finds the function that the caller would have reached. A plugin may have loaded libibverbs
// privately, and a Python wheel may have renamed it, so the global scope is only the first guess.
void* FindInLibibverbs(const void* caller, const char* name, const char* version) {
  void* function = dlvsym(RTLD_NEXT, name, version);
  Dl_info calling{};
  dladdr(caller, &calling);
  for (const char* file : {calling.dli_fname, "libibverbs.so.1"}) {
    if (function != nullptr || file == nullptr) continue;
    if (void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD)) {
      function = dlvsym(library, name, version);
      dlclose(library);
    }
  }
  dlerror();
  return function;
}

// Returns a port's speed in units of 100 Mb/s. Both attributes have a bit for each possible value.
uint64_t SpeedOf(const ibv_port_attr& port) {
  constexpr std::array<uint64_t, 5> kLanes{1, 4, 8, 12, 2};
  constexpr std::array<uint64_t, 8> kLaneSpeeds{25, 50, 100, 100, 140, 250, 500, 1000};
  const auto decode = [](const auto& values, uint8_t bits) {
    const auto bit = static_cast<size_t>(std::countr_zero(bits));
    return bit < values.size() ? values[bit] : 0;
  };
  return decode(kLanes, port.active_width) * decode(kLaneSpeeds, port.active_speed);
}

}  // namespace
}  // namespace verbsd::shim

using namespace verbsd;

#pragma GCC visibility push(default)
extern "C" {

// No command reveals a context's address until it has a queue, and a program's first call may be of
// a verb that the provider lacks.
ibv_context* ibv_open_device(ibv_device* which) {
  const auto next = reinterpret_cast<decltype(&ibv_open_device)>(
      shim::FindInLibibverbs(__builtin_return_address(0), "ibv_open_device", "IBVERBS_1.1"));
  if (next == nullptr) {
    errno = ELIBACC;
    return nullptr;
  }
  ibv_context* context = next(which);
  if (context == nullptr) return nullptr;
  if (shim::Device* device = shim::Device::Of(context)) device->InstallContextOps(*context);
  return context;
}
__asm__(".symver ibv_open_device, ibv_open_device@IBVERBS_1.1, remove");

// libibverbs keeps the provider's function for this in a private table, and gives no hint of where.
int ibv_query_port_speed(ibv_context* context, uint32_t port_number, uint64_t* speed) {
  if (port_number > UINT8_MAX) return EINVAL;
  ibv_port_attr port{};
  const int error = verbs_get_ctx(context)->query_port(context, static_cast<uint8_t>(port_number),
                                                       &port, sizeof port);
  if (error == 0) *speed = shim::SpeedOf(port);
  return error;
}
__asm__(".symver ibv_query_port_speed, ibv_query_port_speed@IBVERBS_1.16, remove");

}  // extern "C"
#pragma GCC visibility pop
