#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "datapath/eal/dpdk.h"
#include "protocol/counters.h"
#include "protocol/time.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

// One worker's queue on a link, through which it sends and receives Ethernet frames.
class LinkQueue {
 public:
  // This limits the packets in flight to one host, from all workers. It is half the smallest
  // receive ring of any link, which leaves the rest for the host's own requests and for ACKs.
  static constexpr uint32_t kPathWindow = 384;

  // How the link shares its NIC with the kernel's network stack.
  enum class Kind : uint8_t {
    kSharedNic,  // The kernel has the rest of the interface's traffic, which we never see.
    kOwnedNic,   // The kernel gets only the frames that we pass to it.
    kKernelUdp,  // The kernel routes and frames our datagrams. The link computes their ICRCs, and
                 // on receipt makes up the MAC addresses and the IPv4 identification.
  };

  class Client {
   public:
    virtual ~Client() = default;

    // The bytes last until this returns. The flag says that the NIC has checked the TCP or UDP sum.
    virtual void OnFrame(Bytes frame, bool l4_checksum_verified) = 0;
    virtual PortCounters& counters() = 0;
    virtual Time now() const = 0;
  };

  explicit LinkQueue(Kind kind) : kind_(kind) {}
  LinkQueue(LinkQueue&&) = delete;
  virtual ~LinkQueue() = default;

  Kind kind() const { return kind_; }
  // This must be called before any of the methods below.
  void Attach(Client& client) { client_ = &client; }

  // Passes a burst of frames to the client, and returns whether there was any work.
  virtual bool Receive() = 0;
  // Returns true if the last Receive emptied the queue, and another would cost a system call.
  virtual bool is_drained() const { return false; }
  // Takes ownership of at most kBurst frames, and counts those that it cannot send.
  virtual void Transmit(std::span<rte_mbuf*> frames) = 0;
  // Only a link of Kind::kOwnedNic does this. The others drop the frame.
  virtual void PassToKernel(Bytes /*frame*/) {}
  virtual bool offloads_tcp_checksum() const { return false; }

  // Retries the frames that could not be sent. If it returns false, some may still be waiting, so
  // the worker must sleep only briefly.
  virtual bool TryFinishTransmit() { return true; }
  // Each descriptor signals an edge when there is something for Receive to do.
  virtual std::vector<int> wake_fds() const = 0;
  // Returns when the worker must look again even if no descriptor wakes it.
  virtual Time PrepareToSleep() { return kNever; }

  // Returns the frames lost to a full receive ring since the last call. The control thread calls
  // this with no pause, so it may only ask the kernel or the driver.
  virtual uint64_t TakeOverruns() = 0;
  // Returns how many packets of this RDMA MTU a peer with the same kind of link can buffer.
  virtual uint32_t PathWindow(uint32_t /*mtu*/) const { return kPathWindow; }

 protected:
  Client& client() const { return *client_; }
  void Count(PortCounter counter, uint64_t amount = 1) { client_->counters().Add(counter, amount); }
  // Passes frames from a DPDK driver to the client, and frees them.
  void DeliverFrames(std::span<rte_mbuf*> frames);
  // Counts and frees frames that could not be sent.
  void Discard(std::span<rte_mbuf*> frames);

 private:
  Kind kind_;
  Client* client_ = nullptr;
};

// A method of sending and receiving frames on one interface, with a queue for each worker.
class Link {
 public:
  // What a link may need to know of its interface.
  struct Netdev {
    std::string name;
    int index = 0;
    uint32_t mtu = 0;
    wire::MacAddress mac{};
    std::vector<wire::IpAddress> addresses;  // The GIDs, and the multicast groups joined.

    bool operator==(const Netdev&) const = default;
  };

  virtual ~Link() = default;

  virtual LinkQueue& queue(size_t worker) = 0;
  // Every worker must be paused. Throws, with the remedy, if the link cannot work in that state.
  virtual void ApplyNetdevState(const Netdev& /*netdev*/) {}
};

// These three links share an interface with the kernel. Each throws, with the remedy, on failure.
// The first uses the kernel's own UDP, with GSO and GRO, and needs no privilege.
std::unique_ptr<Link> OpenSocketLink(const Link::Netdev& netdev, unsigned workers);
// This binds an AF_XDP socket to every receive queue.
std::unique_ptr<Link> OpenAfXdpLink(const Link::Netdev& netdev, unsigned workers);
// This uses DPDK's af_packet driver. `mtu` is the largest RDMA payload that it must carry.
std::unique_ptr<Link> OpenAfPacketLink(const Dpdk& dpdk, const std::string& netdev, uint32_t mtu,
                                       unsigned workers);

}  // namespace verbsd::datapath
