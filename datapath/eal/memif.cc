#include "datapath/eal/memif.h"

#include <rte_interrupts.h>
#include <sys/un.h>

#include <filesystem>
#include <optional>
#include <stdexcept>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "datapath/os/thread_sanitizer.h"

namespace verbsd::datapath {
namespace {

std::optional<std::string> ArgumentOf(const std::string& port, const std::string& key) {
  for (absl::string_view argument : absl::StrSplit(port, ',')) {
    if (absl::ConsumePrefix(&argument, key + "=")) return std::string(argument);
  }
  return std::nullopt;
}

void Wait(sem_t& semaphore) {
  while (sem_wait(&semaphore) != 0) continue;
}

}  // namespace

bool IsMemif(const std::string& port) { return port.starts_with("net_memif"); }

bool IsMemifServer(const std::string& port) {
  const auto role = ArgumentOf(port, "role");
  return role == "server" || role == "master";
}

void RemoveStaleMemifSocket(const std::string& port) {
  if (!IsMemifServer(port) || ArgumentOf(port, "socket-abstract") != "no") return;
  const std::string path = ArgumentOf(port, "socket").value_or("/run/memif.sock");
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  // A listening server refuses a socket of the wrong type with another error, and is undisturbed.
  const UniqueFd probe(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const bool stale =
      connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
      errno == ECONNREFUSED;
  if (stale && std::filesystem::is_socket(path)) unlink(path.c_str());
}

std::string WithMemifDefaults(const std::string& port, unsigned frame_room) {
  return ArgumentOf(port, "bsize") ? port : absl::StrCat(port, ",bsize=", frame_room);
}

InterruptGate::InterruptGate() : handle_(rte_intr_instance_alloc(RTE_INTR_INSTANCE_F_PRIVATE)) {
  sem_init(&arrived_, 0, 0);
  sem_init(&released_, 0, 0);
  AnnotateRelease(this);
  if (handle_ == nullptr || rte_intr_fd_set(handle_, interrupt_fd_.get()) != 0 ||
      rte_intr_type_set(handle_, RTE_INTR_HANDLE_EXT) != 0 ||
      rte_intr_callback_register(handle_, BlockThread, this) != 0) {
    rte_intr_instance_free(handle_);
    throw std::runtime_error("cannot reach DPDK's interrupt thread");
  }
}

InterruptGate::~InterruptGate() {
  Open();
  rte_intr_callback_unregister_sync(handle_, BlockThread, this);
  AnnotateAcquire(this);
  rte_intr_instance_free(handle_);
}

void InterruptGate::BlockThread(void* gate) {
  AnnotateAcquire(gate);
  auto& self = *static_cast<InterruptGate*>(gate);
  eventfd_t count = 0;
  if (eventfd_read(self.interrupt_fd_.get(), &count) == 0) {
    sem_post(&self.arrived_);
    Wait(self.released_);
  }
  AnnotateRelease(gate);
}

void InterruptGate::Open() {
  if (std::exchange(closed_, false)) sem_post(&released_);
}

void InterruptGate::Close() {
  Open();
  closed_ = true;
  eventfd_write(interrupt_fd_.get(), 1);
  Wait(arrived_);
}

}  // namespace verbsd::datapath
