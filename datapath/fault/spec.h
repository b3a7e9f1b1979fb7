#pragma once

#include <infiniband/verbs.h>
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

#include "protocol/verbs/fault_injector.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::datapath {

// A fault as its user has described it. docs/faults.md explains each field.
struct FaultSpec {
  enum class Kind : uint8_t { kPackets, kPartition, kPortDown, kStatus, kEvent, kCall };

  Kind kind = Kind::kPackets;

  // For kPackets. The first five are probabilities.
  double drop = 0, reorder = 0, duplicate = 0, corrupt = 0, ecn = 0;
  Duration delay{}, jitter{};
  double bits_per_second = 0;
  std::optional<uint64_t> seed;

  ibv_wc_status status = IBV_WC_SUCCESS;
  ibv_event_type event = IBV_EVENT_QP_FATAL;
  std::string call;
  int error = 0;

  // Whom it is aimed at.
  std::optional<std::string> user, device;
  std::optional<pid_t> pid;
  std::optional<uint32_t> qp;
  std::optional<wire::IpAddress> peer;
  std::optional<verbs::Traffic> opcode;
  std::optional<verbs::Direction> direction;

  // When it acts.
  std::optional<uint64_t> nth;
  Duration after{};
  std::optional<Duration> lasts;

  bool is_outage() const { return kind == Kind::kPartition || kind == Kind::kPortDown; }
  bool delays_packets() const {
    return reorder != 0 || delay != Duration{} || jitter != Duration{} || bits_per_second != 0;
  }
  bool makes_choices() const {
    return drop + reorder + duplicate + corrupt + ecn != 0 || jitter != Duration{};
  }
  bool AimsAt(const wire::IpAddress& address) const { return !peer || *peer == address; }
};

}  // namespace verbsd::datapath
