#pragma once

#include <semaphore.h>

#include <string>

#include "datapath/os/posix.h"

struct rte_intr_handle;

// What DPDK's memif driver needs that other drivers do not.
namespace verbsd::datapath {

bool IsMemif(const std::string& port);
bool IsMemifServer(const std::string& port);

// A server that was killed leaves its socket's file, which would stop the next from starting.
void RemoveStaleMemifSocket(const std::string& port);

// Makes each slot hold a whole frame, unless the string says otherwise. A frame that takes several
// would leave the ring too short for the path window.
std::string WithMemifDefaults(const std::string& port, unsigned frame_room);

// When its peer leaves, the driver unmaps their rings from DPDK's interrupt thread, with no regard
// for a worker that is reading them. This holds that thread in a callback of ours, so that it can
// be let run only while no worker is.
class InterruptGate {
 public:
  InterruptGate();
  InterruptGate(const InterruptGate&) = delete;
  InterruptGate& operator=(const InterruptGate&) = delete;
  ~InterruptGate();

  void Open();
  // Returns when the thread has had a look at its descriptors, and is held.
  void Close();

 private:
  static void Hold(void* gate);

  bool closed_ = false;
  UniqueFd summons_ = MakeEventFd();
  rte_intr_handle* handle_;
  sem_t arrived_{};
  sem_t released_{};
};

}  // namespace verbsd::datapath
