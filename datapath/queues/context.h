#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <vector>

#include "datapath/memory/client_memory.h"
#include "datapath/os/list.h"
#include "datapath/queues/arena.h"
#include "datapath/queues/event_pipe.h"
#include "protocol/verbs/key_table.h"
#include "verbs_shim/abi/rings.h"

namespace verbsd::datapath {

class Port;
class Qp;
class Worker;

// An object that events can be about. libibverbs will not destroy one until the application has
// acknowledged as many events as we say it has read.
struct EventSource {
  uint64_t user_handle = 0;
  uint32_t events = 0;
};

// One open device of one process, as its worker sees it. The control thread makes, changes and
// destroys it, and all that is in it, only under a Pause.
class Context : public ListHook<Context> {
 public:
  struct Client {
    pid_t pid;
    uid_t uid;
  };

  Context(Worker& worker, Port& port, Arena& arena, UniqueFd memory, Client client,
          std::string name);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  Worker& worker() const { return worker_; }
  Port& port() const { return port_; }
  Arena& arena() const { return arena_; }
  ClientMemory& memory() { return memory_; }
  verbs::KeyTable& keys() { return keys_; }
  EventPipe& async_events() { return async_events_; }
  int doorbell_fd() const { return doorbell_fd_.get(); }
  const Client& client() const { return client_; }
  // The device and the process, for the log.
  const std::string& name() const { return name_; }

  void Count(DeviceCounter counter);
  void Raise(EventSource& source, ibv_event_type event);
  // How many events about the source the application has read. It will get no more.
  uint32_t RetireEvents(const EventSource& source);

  void SetQp(uint32_t handle, Qp* qp);
  // Those that may have requests which have not completed, and whose doorbells have been answered.
  List<Qp, Context>& active_qps() { return active_qps_; }

  // Schedules the QPs whose doorbells have rung. False if none had.
  bool AnswerDoorbells();
  // Says whether the worker is looking at the doorbells.
  void SetAttended(bool attended) { doorbells_.attended.store(attended); }
  int ringing_cpu() const { return doorbells_.cpu.load(std::memory_order_relaxed); }

 private:
  Worker& worker_;
  Port& port_;
  Arena& arena_;
  Client client_;
  std::string name_;
  ClientMemory memory_;
  verbs::KeyTable keys_;
  EventPipe async_events_;
  Arena::Block doorbell_block_;
  abi::Doorbells& doorbells_;
  UniqueFd doorbell_fd_ = MakeEventFd();
  std::vector<Qp*> qps_;
  List<Qp, Context> active_qps_;
};

}  // namespace verbsd::datapath
