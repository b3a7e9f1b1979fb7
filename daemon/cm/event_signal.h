#pragma once

#include <sys/socket.h>

#include <array>

#include "datapath/os/posix.h"

namespace verbsd::daemon {

// The descriptor of an event channel, which is readable while it holds a signal. It is a socket, so
// that the shim can wait for the signal without taking it, and take it without waiting.
class EventSignal {
 public:
  EventSignal() {
    std::array<int, 2> ends{};
    CheckCall(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()),
              "creating an event channel");
    ours_ = UniqueFd(ends[0]);
    clients_ = UniqueFd(ends[1]);
  }

  int client_end() const { return clients_.get(); }

  // False if it could not be sent.
  bool Send() { return send(ours_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1; }
  // False if the client has taken it.
  bool Withdraw() {
    char signal = 0;
    return recv(clients_.get(), &signal, 1, MSG_DONTWAIT) == 1;
  }

 private:
  UniqueFd ours_;
  UniqueFd clients_;
};

}  // namespace verbsd::daemon
