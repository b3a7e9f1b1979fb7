#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <string>

#include "datapath/os/log.h"
#include "protocol/evidence.h"
#include "protocol/wire/identifiers.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::datapath {

struct Process {
  pid_t pid = 0;
  uid_t uid = 0;
  std::string name;  // As in "pid 412 (rping)".
};

// Something that has gone wrong on a device, as the log and `verbsctl doctor` tell it.
struct Incident {
  enum class Kind : uint8_t { kConnection, kQp, kStall, kLoss, kDrops, kCall };
  static constexpr std::array kKindNames{"connection", "qp", "stall", "loss", "drops", "call"};

  Kind kind;
  Cause cause = Cause::kUnanswered;
  Severity severity = Severity::kWarning;
  std::optional<Process> process;
  wire::IpAddress peer;
  // An incident repeats another if only the subject differs, so numbers that vary belong there.
  std::string subject;
  std::string event;                  // As in "RETRY_EXC_ERR (status 12)". It may be empty.
  std::string finding;                // If it is empty, the cause's own is used.
  std::optional<std::string> remedy;  // So it is here.

  std::string Describe() const;
  std::string Remedy() const;
};

// Returns the subject of an incident of drops, as in "dropped 3 packets from 192.0.2.1 for QP
// 0x11". An unspecified `sender` stands for several.
std::string DropSubject(uint64_t packets, const std::optional<wire::IpAddress>& sender = {},
                        std::optional<wire::QpNumber> qp = {});

// Asks the control thread to find out why a peer does not answer, and then to log the incident.
struct Inquiry {
  enum class Purpose : uint8_t {
    kExplain,
    kPrepare,        // The probe only starts early, so that a failure need not wait for it.
    kExplainDelay,   // Nothing has failed yet, so a program that is only slow is no warning.
    kConfirmOneWay,  // There is no incident unless the probe shows that the peer cannot hear us.
  };

  Purpose purpose = Purpose::kExplain;
  Incident incident;
  Evidence evidence;
  wire::IpAddress source;
  std::optional<wire::QpNumber> qp;  // `verbsctl res` is to show the cause for this QP.
};

}  // namespace verbsd::datapath
