#pragma once

#include <memory>

#include "daemon/net/interface.h"
#include "daemon/net/kernel_tcp.h"
#include "datapath/stream/tcp_port.h"
#include "protocol/tcp/socket.h"

namespace verbsd::daemon {

// iWARP's streams on our own TCP, for a NIC that DPDK owns. A connection starts on the home worker,
// and moves to its QP's. The kernel still gives out every port number, so its connections and ours
// never collide. This must outlive its streams and listeners.
class OwnTcp {
 public:
  class Listener final : private tcp::Observer {
   public:
    // The caller must hold the port in the kernel.
    Listener(OwnTcp& tcp, const SocketAddress& address, uint8_t traffic_class,
             IncomingStream::Handler handler);
    ~Listener() override;

   private:
    void OnReady() override { eventfd_write(ready_.get(), 1); }
    void Accept();

    OwnTcp& tcp_;
    uint16_t port_;
    uint8_t traffic_class_;
    IncomingStream::Handler handler_;
    UniqueFd ready_ = MakeEventFd();
    EventLoop::Watch watch_;
    EventLoop::Timeout retry_;
    std::unique_ptr<tcp::Listener> listener_;
  };

  using DeviceOnWorker = std::function<datapath::WorkerDevice(const datapath::Pause&)>;
  OwnTcp(Interface& interface, Duration timeout, const DeviceOnWorker& device);

  // Takes another port if that of `from` is in use.
  std::unique_ptr<datapath::Stream> Connect(SocketAddress from, const SocketAddress& to,
                                            uint8_t traffic_class);

 private:
  class TcpStream;

  datapath::Workers& workers() const { return interface_.host().workers; }
  datapath::Worker& home() const { return workers()[datapath::TcpSteering::kHomeWorker]; }
  tcp::Stack& stack(const datapath::Pause& pause) const { return ports_.Get(pause).stack(); }
  void Unsteer(const tcp::Endpoints& ends);

  Interface& interface_;
  datapath::TcpPort::Shared shared_;
  datapath::PerWorker<datapath::TcpPort> ports_;
};

}  // namespace verbsd::daemon
