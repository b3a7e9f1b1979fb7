#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "datapath/os/posix.h"
#include "datapath/stream/stream.h"
#include "datapath/stream/tcp_port.h"
#include "datapath/worker/worker.h"
#include "protocol/tcp/socket.h"

namespace verbsd::datapath {

// The control thread's hold on every worker's TCP for one port. A connection starts on the home
// worker, and moves to its QP's. It must outlive its streams and listeners.
class TcpTeam {
 public:
  class Listener final : private tcp::Observer {
   public:
    struct Accepted {
      std::unique_ptr<Stream> stream;
      tcp::Endpoints ends;
    };

    // Throws if the address and port have a listener.
    Listener(TcpTeam& team, const wire::IpAddress& address, uint16_t port, uint8_t traffic_class);
    Listener(const Listener&) = delete;
    Listener& operator=(const Listener&) = delete;
    ~Listener() override;

    // Signals an edge when there may be more to accept.
    int fd() const { return ready_.get(); }
    // Throws if there is no file descriptor for it, and then leaves the connection waiting.
    std::optional<Accepted> Accept();

   private:
    void OnReady() override { eventfd_write(ready_.get(), 1); }

    TcpTeam& team_;
    uint16_t port_;
    uint8_t traffic_class_;
    UniqueFd ready_ = MakeEventFd();
    std::unique_ptr<tcp::Listener> listener_;
  };

  TcpTeam(const Worker::Team& workers, const TcpPort::Spec& spec);
  TcpTeam(const TcpTeam&) = delete;
  TcpTeam& operator=(const TcpTeam&) = delete;
  ~TcpTeam();

  // Null if those endpoints are in use. The stream keeps `reservation` open for as long as it
  // lives.
  std::unique_ptr<Stream> Connect(const tcp::Endpoints& ends, uint8_t traffic_class,
                                  UniqueFd reservation);

  // Signals an edge when ForgetEnded has something to do.
  int ended_fd() const { return ended_.get(); }
  void ForgetEnded();

 private:
  class TcpStream;

  Worker& home() const { return *workers_[TcpSteering::kHome]; }
  tcp::Stack& stack(size_t worker) const { return ports_[worker]->stack(); }

  const Worker::Team& workers_;
  TcpSteering steering_;
  UniqueFd ended_ = MakeEventFd();
  std::vector<std::unique_ptr<TcpPort>> ports_;
};

}  // namespace verbsd::datapath
