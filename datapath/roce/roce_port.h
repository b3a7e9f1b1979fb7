#pragma once

#include <array>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "datapath/capture/capture.h"
#include "datapath/incident/drop_runs.h"
#include "datapath/net/mailbox.h"
#include "datapath/os/message_queue.h"
#include "protocol/roce/base/port.h"
#include "protocol/roce/base/time_wait.h"
#include "protocol/roce/bulk/pool.h"

namespace verbsd::datapath {

class RoceDemux;
class RoceQp;

// A management datagram (MAD) for QP 1, on its way to the control thread.
struct ReceivedMad {
  wire::Flow flow;
  wire::Mad mad;
};

// One worker's side of a RoCE device's port. It chooses the route for what its QPs send, and
// checks what arrives and delivers it to a QP. A packet for an address of this daemon goes through
// the mailbox and not the link, and so needs no ICRC.
class RocePort final : public roce::Port,
                       public ListHook<RocePort>,
                       private roce::PacketSink,
                       private WorkerInterface::Protocol,
                       private Mailbox::Recipient {
 public:
  struct Options {
    bool ecn = false;
    bool bulk_leg = false;
  };

  RocePort(RoceDemux& demux, const WorkerDevice& device, const Options& options,
           roce::PeerTable& peers, MessageQueue<ReceivedMad>& mads);
  RocePort(RocePort&&) = delete;
  ~RocePort() override;

  bool Owns(const wire::IpAddress& address) const { return interface_.Owns(address); }
  // Returns the port of this daemon that has the address, or null.
  RocePort* LocalPortOf(const wire::IpAddress& address);
  bool has_link() const { return interface_.link() != nullptr; }
  PortCounters& counters() override { return counters_; }
  DropRuns& drop_runs() { return drop_runs_; }

  void Add(RoceQp& qp);
  void Remove(RoceQp& qp);
  RoceQp* FindQp(wire::QpNumber number) const;
  bool IsInTimeWait(wire::QpNumber qp) const { return time_wait_.Contains(qp); }
  // The QPs of this worker that are attached to a multicast group.
  std::vector<RoceQp*>& MembersOf(const wire::IpAddress& group) { return members_[group]; }
  void Detach(RoceQp& qp, const wire::IpAddress& group);

  // Sends a UDP payload that was built elsewhere, and has been counted.
  void SendBuilt(const wire::Flow& flow, Bytes udp_payload, bool corrupted);

  roce::PacketWriter Open(const wire::Flow& flow, roce::Peer* peer, size_t max_payload) override;
  std::shared_ptr<roce::Peer> PeerAt(const wire::IpAddress& host) override {
    return PeerAt(host, {});
  }
  std::shared_ptr<roce::Peer> PeerAt(const wire::IpAddress& host, std::optional<uid_t> faulty_user);
  size_t worker() const override { return mailbox_.worker(); }
  uint32_t queue_capacity() const override;
  roce::bulk::Pool* BulkPoolFor(const wire::IpAddress& host) override;
  bool uses_ecn() const override { return options_.ecn; }
  bool prefers_equal_sizes() const override { return interface_.ethernet() == nullptr; }
  uint32_t active_mtu() const override { return interface_.state().active_mtu; }

 private:
  MutableBytes Reserve(size_t size) override;
  void Commit() override { SendDetour(/*corrupted=*/false); }
  void SendDetour(bool corrupted);
  void CopyToLink(Bytes udp_payload, bool corrupted);

  bool OnRun(const PacketRun& run) override;
  bool OnOtherDatagram(Bytes ip, PortCounter drop, bool l4_checksum_verified) override;
  void OnForwarded(Bytes ip, uint32_t source_qp) override;
  void EndBurst() override { known_remote_.reset(); }
  Drop CheckAddresses(const wire::Flow& flow);
  RocePort* SiblingAt(const wire::IpAddress& address);
  void Steer(const wire::Envelope& envelope, Bytes udp_payload, const wire::Packet& packet);
  void ForwardToAllWorkers(Bytes headers, Bytes udp_payload);
  void Deliver(const wire::Envelope& envelope, Bytes udp_payload, const wire::Packet& packet);
  void DeliverMulticast(const wire::Datagram& datagram, const wire::Packet& packet);
  Drop DeliverMad(const wire::Flow& flow, const wire::Packet& packet);
  void CountArrival(const wire::Envelope& envelope, Bytes udp_payload, uint32_t packets = 1);
  void RecordArrival(const wire::Envelope& envelope, Bytes udp_payload);
  void Discard(const wire::Envelope& envelope, Bytes udp_payload, PortCounter reason,
               std::optional<wire::QpNumber> qp = {});

  RoceDemux& demux_;
  Mailbox& mailbox_;
  const DeviceId id_;
  WorkerInterface& interface_;
  PortCounters& counters_;
  const Options options_;
  roce::PeerTable&
      peers_;  // The ports of all workers share it, and only the control thread uses it.
  MessageQueue<ReceivedMad>& mads_;

  absl::flat_hash_map<wire::QpNumber, RoceQp*> qps_;
  absl::flat_hash_map<wire::IpAddress, std::vector<RoceQp*>> members_;
  roce::TimeWait time_wait_;
  roce::bulk::Pool bulk_pool_;
  DropRuns drop_runs_;

  std::optional<wire::IpAddress> known_remote_;  // Addresses change only between bursts.
  std::array<Bytes, kBurst> followers_;          // This lists the payloads of a received train.

  // A packet that does not go straight to the link is built here, as a whole datagram.
  struct {
    wire::Flow flow;
    roce::Peer* peer = nullptr;
    size_t size = 0;
    std::array<uint8_t, wire::kMaxMtu + wire::kMaxXrcOverhead> bytes{};
  } detour_;
};

// What one worker's RoCE ports share: the way to each other, and the one open receive batch.
class RoceDemux {
 public:
  RoceDemux(EventLoop& loop, Mailbox& mailbox, Capture& capture)
      : loop_(loop), mailbox_(mailbox), capture_(capture) {}

  // Returns the port that has the address, as `from` understands it, or null.
  RocePort* PortOwning(const wire::IpAddress& address, const WorkerInterface& from);
  // Returns only a port that other hosts may reach.
  RocePort* LinkedPortOwning(const wire::IpAddress& address);
  bool IsInTimeWait(wire::QpNumber qp) const;
  void EndReceiveBatch();

 private:
  friend class RocePort;

  // Makes the QP the one whose receive batch is open.
  RoceQp& BatchFor(RoceQp& qp);

  EventLoop& loop_;
  Mailbox& mailbox_;
  Capture& capture_;
  List<RocePort> ports_;
  RoceQp* receiver_ = nullptr;  // The QP whose receive batch is open.
};

}  // namespace verbsd::datapath
