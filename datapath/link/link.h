#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "datapath/eal/dpdk.h"
#include "protocol/counters.h"
#include "protocol/roce/base/port.h"
#include "protocol/time.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

class EthernetQueue;

// What decides a packet's next hop. Routing rules may choose a table by the source address.
struct AddressPair {
  wire::IpAddress source;
  wire::IpAddress destination;

  static AddressPair Of(const wire::Flow& flow) { return {flow.source, flow.destination}; }
  bool operator==(const AddressPair&) const = default;

  template <typename H>
  friend H AbslHashValue(H state, const AddressPair& pair) {
    return H::combine(std::move(state), pair.source, pair.destination);
  }
};

// Consecutive UDP payloads for the RoCE port that have one size, and arrived under the same
// headers.
struct PacketRun : wire::Envelope {
  std::span<const Bytes> payloads;
  // A UDP socket does not report the IPv4 identification, which the ICRC covers. The headers then
  // have 0 there, and this is the likely value for the first payload.
  std::optional<uint16_t> guessed_identification;
};

// One worker's queue on a link. It sends and receives RoCE packets in runs, so that what they have
// in common is worked out once.
class LinkQueue {
 public:
  // This limits the packets in flight to one host, from all workers. It is half the smallest
  // receive ring of any link, which leaves the rest for the host's own requests and for ACKs.
  static constexpr uint32_t kPathWindow = 384;

  // The interface that the queue serves. The bytes that it is given last until the call returns.
  class Client {
   public:
    virtual ~Client() = default;

    // Returns false if the interface has no RoCE device.
    virtual bool OnRun(const PacketRun& run) = 0;
    virtual PortCounters& counters() = 0;
    virtual Time now() const = 0;

    // Only an EthernetQueue calls the rest.

    // Takes a frame that is not RoCE, for the reason `drop`. Returns false if nobody wants it.
    virtual bool OnOtherFrame(Bytes frame, PortCounter drop, bool l4_checksum_verified) = 0;
    // Sets the addresses in a frame's header. Returns false if the next hop's is not known yet.
    virtual bool Address(const AddressPair& ends, wire::EthernetHeader& header) = 0;
    // Keeps such a frame until the next hop is known.
    virtual void AwaitNextHop(const AddressPair& ends, rte_mbuf* frame) = 0;
    virtual rte_mempool* pool() const = 0;
  };

  LinkQueue() = default;
  LinkQueue(LinkQueue&&) = delete;
  virtual ~LinkQueue() = default;

  // This must be called before any of the methods below.
  void Attach(Client& client) { client_ = &client; }
  // Returns null if the kernel does the framing.
  virtual EthernetQueue* ethernet() { return nullptr; }

  // Passes a burst of packets to the client, and returns whether there was any work.
  virtual bool Receive() = 0;
  // Returns true if the last Receive emptied the queue, and another would cost a system call.
  virtual bool is_drained() const { return false; }

  // Returns the sink for a flow's packets, which lasts until the next Open or Flush. They may be
  // sent with GSO if they have a `peer`.
  virtual roce::PacketSink& Open(const wire::Flow& flow, roce::Peer* peer) = 0;
  // Ends a burst, and sends its packets. If `more` follow at once, some may wait for the next call.
  virtual void Flush(bool more) = 0;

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

 private:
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
    std::vector<wire::IpAddress> addresses;  // The GIDs, the groups joined and the siblings.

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
