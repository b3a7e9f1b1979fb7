#pragma once

#include <semaphore.h>

#include <string>

#include "datapath/os/posix.h"

struct rte_intr_handle;

// These work around the peculiarities of DPDK's memif driver.
namespace verbsd::datapath {

bool IsMemif(const std::string& port);
bool IsMemifServer(const std::string& port);

// A server that was killed leaves its socket's file, which would stop the next from starting.
void RemoveStaleMemifSocket(const std::string& port);

// Makes each slot hold a whole frame, unless the string says otherwise. A frame that takes several
// would leave the ring too short for the path window.
std::string WithMemifDefaults(const std::string& port, unsigned frame_room);

// When its peer disconnects, the driver unmaps their rings from DPDK's interrupt thread, even if a
// worker is reading them. While this gate is closed, that thread is blocked in a callback of ours.
// The gate may be opened only while no worker uses the rings.
class InterruptGate {
 public:
  InterruptGate();
  ~InterruptGate();

  void Open();
  // Returns once the interrupt thread has polled its descriptors and is blocked.
  void Close();

 private:
  static void BlockThread(void* gate);

  bool closed_ = false;
  UniqueFd interrupt_fd_ = MakeEventFd();
  rte_intr_handle* handle_;
  sem_t arrived_{};
  sem_t released_{};
};

}  // namespace verbsd::datapath
