#pragma once

#include "protocol/roce/bulk/leg.h"
#include "tests/harness/sim/script.h"

// Fixtures for the tests of the bulk leg (docs/bulk-leg.md).
namespace verbsd::sim {

class BulkOpening : public ScriptedTest<IBV_QPT_RC> {
 protected:
  static constexpr uint32_t kLong = 16 * kMtu;

  BulkOpening() {
    host_a.bulk_pool.emplace();
    host_b.bulk_pool.emplace();
  }

  static bool IsLegData(const wire::Packet& packet) {
    return packet.service == wire::Service::kBulk && !packet.is(wire::kBulkControl);
  }
};

// Each test calls Open(), which negotiates the leg and then clears the log.
class Bulk : public BulkOpening {
 protected:
  static constexpr uint32_t kNext = kPsn + kLong / kMtu;

  void Open(const Connection& connection = {}) {
    Connect(a, b, connection);
    Post(Operation::kWrite, kLong, 1 << 19);
    Run();
    a.sent.clear();
    network.log.clear();
  }

  // The leg opens on a WRITE of half the length, and then repairs the last response to a READ.
  void OpenLossy() {
    Connect(a, b);
    Post(Operation::kWrite, kLong / 2, 1 << 19);
    Run();
    network.lose = [](const Network::Record& sent) {
      return sent.packet.opcode == Opcode::kReadResponseLast && sent.packet.beth.attempt == 0;
    };
    Post(Operation::kRead, kLong / 2, 1 << 19);
    Run();
    a.sent.clear();
  }

  static bool IsResponse(const Network::Record& sent) {
    return IsLegData(sent.packet) && sent.packet.is(wire::kResponse);
  }

  // Loses the packet with this PSN for as long as `losing` is set.
  void KeepLosing(uint32_t psn) {
    network.lose = [this, psn](const Network::Record& sent) {
      return losing && sent.payload_size == kMtu && sent.packet.psn == psn;
    };
  }

  bool losing = true;
};

}  // namespace verbsd::sim
