#pragma once

#include <cstdint>
#include <memory>

#include "protocol/byte_stream.h"
#include "protocol/iwarp/scratch.h"
#include "protocol/iwarp/startup.h"
#include "protocol/verbs/queue_pair.h"

namespace verbsd::iwarp {

class Connection;

// An iWARP QP. Its states stand for those of verbs: Idle is RESET, INIT or RTR, and Closing is SQD.
// Terminate is ERR to the application at once, while the connection stays to get the message out.
class QueuePair final : public verbs::QueuePair {
 public:
  QueuePair(const verbs::QpParts& parts, Scratch& scratch);
  ~QueuePair() override;

  // ibv_modify_qp. It refuses a change that is not allowed.
  void Modify(const ibv_qp_attr& changes, unsigned mask);

  bool is_idle() const { return state() < IBV_QPS_RTS; }
  // Takes an idle QP to RTS. The owner must run it whenever the stream has news.
  void Connect(Time now, std::unique_ptr<ByteStream> stream, const Agreement& agreement);
  // Finishes the messages under way, then closes our half and waits for the peer's.
  void Close();

  // A turn receives as well as sends.
  uint32_t Transmit(Time now, uint32_t budget) override;
  Time deadline() const override;
  void OnTimer(Time now) override;
  bool has_sends_in_progress() const override;

 private:
  uint32_t SendPackets(Time now, uint32_t budget) override;
  void Abandon() override;

  Scratch& scratch_;
  std::unique_ptr<Connection> connection_;
  bool close_wanted_ = false;
};

}  // namespace verbsd::iwarp
