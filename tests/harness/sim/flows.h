#pragma once

#include <deque>
#include <numeric>
#include <vector>

#include <gtest/gtest.h>

#include "tests/harness/sim/host.h"

namespace verbsd::sim {

// Senders that stream data to one receiver through one switch port, for tests of goodput and
// fairness. Either each sender SENDs or WRITEs, or the receiver READs from each.
class Flows {
 public:
  struct Plan {
    uint32_t senders = 1;
    verbs::Operation operation = verbs::Operation::kWrite;
    uint32_t message_size = 65536;
    uint32_t depth = 16;
    bool bulk_leg = true;
    Connection connection{.rd_atomic = 16};
  };

  struct Result {
    double share;      // Goodput as a share of the port's limit with full standard packets.
    double fairness;   // Jain's index.
    uint64_t dropped;  // The packets that the switch port dropped.
  };

  Flows(Network& network, const Plan& plan)
      : receiver(network, kAddressB, plan.message_size),
        port(network.PortTo(kAddressB)),
        network_(network),
        plan_(plan),
        completed_(plan.senders) {
    network.keeps_log = false;
    if (plan.bulk_leg) receiver.bulk_pool.emplace();
    for (uint32_t i = 0; i < plan.senders; ++i) {
      const auto address = wire::IpAddress::FromV4({198, 51, 100, static_cast<uint8_t>(i + 10)});
      Host& sender = senders.emplace_back(network, address, plan.message_size);
      sender.bulk_pool.emplace();
      Endpoint& from = sender.AddEndpoint();
      Endpoint& to = receiver.AddEndpoint();
      Connect(from, to, plan.connection);
      Endpoint& requester = plan.operation == verbs::Operation::kRead ? to : from;
      requester.sent.on_push = [this, &requester, i](const ibv_wc& completion) {
        ASSERT_EQ(completion.status, IBV_WC_SUCCESS) << requester.failure;
        ++completed_[i];
        Post(requester);
      };
      to.received.on_push = [this, &to](const ibv_wc&) { PostReceive(to); };
      for (uint32_t posted = 0; posted < plan.depth; ++posted) {
        Post(requester);
        PostReceive(to);
      }
    }
  }

  Result Measure(Duration warm_up, Duration period) {
    network_.RunFor(warm_up);
    std::ranges::fill(completed_, 0);
    port.dropped = 0;
    network_.RunFor(period);
    const double sum = std::reduce(completed_.begin(), completed_.end());
    const double squares =
        std::inner_product(completed_.begin(), completed_.end(), completed_.begin(), 0.0);
    const uint32_t mtu = verbs::MtuBytes(plan_.connection.mtu);
    const size_t frame = SwitchPort::kEthernetOverhead + receiver.FlowTo(receiver).header_size() +
                         wire::PacketSize({.opcode = wire::Opcode::kWriteMiddle}, mtu);
    const double bits = sum * plan_.message_size / mtu * static_cast<double>(8 * frame);
    return {bits / std::chrono::duration<double>(period).count() / port.bits_per_second,
            sum * sum / (plan_.senders * squares), port.dropped};
  }

  // Sums a counter over all hosts.
  uint64_t operator[](PortCounter counter) const {
    uint64_t total = receiver.counters[counter];
    for (const Host& sender : senders) total += sender.counters[counter];
    return total;
  }

  Host receiver;
  std::deque<Host> senders;
  SwitchPort& port;

 private:
  void Post(Endpoint& requester) const {
    requester.PostRdma(plan_.operation, plan_.message_size, IBV_SEND_SIGNALED);
  }

  void PostReceive(Endpoint& to) const { to.PostReceive(0, {Host::Sge(0, plan_.message_size)}); }

  Network& network_;
  Plan plan_;
  std::vector<double> completed_;
};

}  // namespace verbsd::sim
