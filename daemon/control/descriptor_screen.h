#pragma once

#include <list>
#include <memory>
#include <vector>

#include "daemon/control/session.h"
#include "datapath/os/event_loop.h"
#include "datapath/os/thread_pool.h"

namespace verbsd::daemon {

// Keeps from the control thread the descriptors that could block it. Even to ask what file system
// one is on, or to close it, may wait for a server that the client runs.
class DescriptorScreen {
 public:
  explicit DescriptorScreen(EventLoop& loop) : sweep_(loop, kNever, [this] { Sweep(); }) {}

  // Leaves those that are in /proc or of a memfd. The others are closed, and become empty.
  //
  // A thread that this leaves stalled counts as one of the user's connections. Beyond that limit it
  // takes the charge of the client's own, and returns false so that the caller closes that.
  bool Screen(std::vector<UniqueFd>& descriptors, const Client& client, Charge& of_connection);

 private:
  struct Stalled {
    std::shared_ptr<datapath::BlockingCall> call;
    Charge charge;
  };

  void Sweep();

  datapath::ThreadPool threads_;
  std::list<Stalled> stalled_;
  EventLoop::Timeout sweep_;
};

}  // namespace verbsd::daemon
