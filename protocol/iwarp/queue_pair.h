#pragma once

#include <cstdint>
#include <memory>

#include "protocol/byte_stream.h"
#include "protocol/iwarp/scratch.h"
#include "protocol/iwarp/startup.h"
#include "protocol/verbs/queue_pair.h"

namespace verbsd::iwarp {

class Closer;
class Connection;

// An iWARP QP. In verbs, its Idle state is RESET, INIT or RTR, and Closing is SQD. Terminate shows
// as ERR at once, while a Closer keeps the stream to deliver the Terminate message.
class QueuePair final : public verbs::QueuePair {
 public:
  QueuePair(const verbs::QpParts& parts, Scratch& scratch);
  ~QueuePair() override;

  // Implements ibv_modify_qp, and throws if the change is not allowed.
  void Modify(const ibv_qp_attr& changes, unsigned mask);

  bool is_idle() const { return state() < IBV_QPS_RTS; }
  // Returns zero if the QP is not connected.
  uint32_t segment_size() const;
  // Moves an idle QP to RTS. The owner must then call Transmit whenever the stream is ready.
  void Connect(Time now, std::unique_ptr<ByteStream> stream, const NegotiatedParams& negotiated);
  // Finishes the messages in progress, half-closes, and waits briefly for the peer to close.
  void Close();
  // Gives up the stream, before the QP is destroyed or connected again. Returns null if it has
  // ended.
  std::unique_ptr<Closer> ReleaseStream(Time now);

  // On iWARP, this call also receives.
  uint32_t Transmit(Time now, uint32_t budget) override;
  Time deadline() const override;
  void OnTimer(Time now) override;
  void HurryDelayed() override;
  void UpdateCounters() override;
  verbs::Observation Observe(Time now) override;
  bool has_sends_in_progress() const override;
  bool MayAsk(const verbs::QueuePair& peer, unsigned access) const override;

 private:
  Pairing PairWith(const verbs::QueuePair& peer) override;
  uint32_t SendPackets(Time now, uint32_t budget) override;
  void Abandon() override;
  void RunCloser(Time now);

  Scratch& scratch_;
  std::unique_ptr<Connection> connection_;
  std::unique_ptr<Closer> closer_;  // This takes the stream when the connection has stopped.
  bool close_wanted_ = false;
};

}  // namespace verbsd::iwarp
