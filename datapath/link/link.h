#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "datapath/eal/dpdk.h"
#include "protocol/counters.h"
#include "protocol/time.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

// One worker's way to send and receive Ethernet frames.
class LinkQueue {
 public:
  // The packets in flight to one host, from all workers. Half the smallest receive ring of a link:
  // the rest is for the host's own requests and for ACKs.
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

    // The bytes last until it returns. `l4_checksum_verified` says that the NIC has checked the TCP
    // or UDP sum.
    virtual void OnFrame(Bytes frame, bool l4_checksum_verified) = 0;
    virtual PortCounters& counters() = 0;
    virtual Time now() const = 0;
  };

  explicit LinkQueue(Kind kind) : kind_(kind) {}
  LinkQueue(const LinkQueue&) = delete;
  LinkQueue& operator=(const LinkQueue&) = delete;
  virtual ~LinkQueue() = default;

  Kind kind() const { return kind_; }
  // Comes before any of the rest.
  void Attach(Client& client) { client_ = &client; }

  // Hands the client a burst. False if there was nothing to do.
  virtual bool Receive() = 0;
  // The last Receive left nothing behind, and the next would cost a system call.
  virtual bool is_drained() const { return false; }
  // Takes ownership of at most kBurst frames, and counts those that it cannot send.
  virtual void Transmit(std::span<rte_mbuf*> frames) = 0;
  // For Kind::kOwnedNic.
  virtual void PassToKernel(Bytes /*frame*/) {}
  // Whether the NIC fills in TCP checksums.
  virtual bool offloads_tcp_checksum() const { return false; }

  // Called when idle. True if frames may still be waiting to leave, so a sleep must be short.
  virtual bool FinishTransmit() { return false; }
  // Each signals an edge when there is something for Receive to do.
  virtual std::vector<int> wake_fds() const = 0;
  // Returns when the worker must look again even if no descriptor wakes it.
  virtual Time PrepareToSleep() { return kNever; }

  // Returns the frames lost to a full receive ring since the last call. The control thread calls
  // this with no pause, so it may only ask the kernel or the driver.
  virtual uint64_t TakeOverruns() = 0;
  // What a peer with a link like this one can take at once, in packets of an RDMA MTU.
  virtual uint32_t PathWindow(uint32_t /*mtu*/) const { return kPathWindow; }

 protected:
  Client& client() const { return *client_; }
  void Count(PortCounter counter, uint64_t amount = 1) { client_->counters().Add(counter, amount); }
  // Hands the client frames from a DPDK driver, and frees them.
  void HandOver(std::span<rte_mbuf*> frames);
  // Counts and frees frames that could not be sent.
  void Discard(std::span<rte_mbuf*> frames);

 private:
  Kind kind_;
  Client* client_ = nullptr;
};

// A way to the wire, with a queue for each worker.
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
  // Takes up the interface's state, with every worker paused. Throws, with the remedy, if it can't.
  virtual void Follow(const Netdev& /*netdev*/) {}
};

}  // namespace verbsd::datapath
