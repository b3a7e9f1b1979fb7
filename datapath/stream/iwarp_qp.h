#pragma once

#include "datapath/os/message_queue.h"
#include "datapath/queues/qp.h"
#include "datapath/stream/kernel_stream.h"
#include "datapath/stream/orphaned_streams.h"
#include "protocol/iwarp/queue_pair.h"

namespace verbsd::datapath {

// An iWARP QP. It knows the RDMA CM id that connected it, and reports when it disconnects.
class IwarpQp final : public Qp {
 public:
  struct Connection {
    uint32_t cm_id = 0;
    MessageQueue<uint32_t>* ended = nullptr;  // This is sent `cm_id` when the QP disconnects.
  };

  IwarpQp(Context& context, const Spec& spec, iwarp::Scratch& scratch, KernelSockets& sockets,
          OrphanedStreams& orphans);
  ~IwarpQp() override;

  iwarp::QueuePair& iwarp() const { return iwarp_; }
  KernelSockets& sockets() const { return sockets_; }
  // Returns zero unless the QP is connected.
  uint32_t cm_id() const { return connection_.cm_id; }

  void Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow&) override {
    iwarp_.Modify(changes, mask);
  }
  std::string peer() const override;
  Ends ends() const override;
  wire::IpAddress local_address() const override { return local_; }
  uint32_t mtu() const override { return iwarp_.segment_size(); }

  // Takes an idle QP to RTS, on a stream that has been through MPA's startup.
  void Connect(std::unique_ptr<Stream> stream, const iwarp::NegotiatedParams& agreement,
               const wire::IpAddress& local, const wire::IpAddress& peer, uint16_t peer_port,
               const Connection& connection);
  void OnStreamReady();
  // The stream says so if its other end is in this daemon too.
  void SetPeerEnd(LocalEnd end) { peer_end_ = end; }

 private:
  Qp* LocalPeer() const override { return peer_end_ ? sockets_.QpWith(*peer_end_) : nullptr; }
  void OnStateChange(ibv_qp_state state) override;
  void Disconnect();
  void ReleaseStream();

  KernelSockets& sockets_;
  OrphanedStreams& orphans_;
  Connection connection_;
  wire::IpAddress local_;
  wire::IpAddress peer_;
  uint16_t peer_port_ = 0;
  std::optional<LocalEnd> peer_end_;
  iwarp::QueuePair& iwarp_;
};

}  // namespace verbsd::datapath
