#pragma once

#include <optional>
#include <vector>

#include "datapath/incident/incident_desk.h"
#include "protocol/counters.h"

namespace verbsd::datapath {

// Gathers the packets that one worker drops into runs of one sender, reason and QP, and reports
// them once a second. It keeps few runs at a time, so a flood costs it little.
class DropRuns {
 public:
  struct Key {
    wire::IpAddress sender;  // It is unspecified for damaged packets, and for a mix of senders.
    PortCounter reason;
    std::optional<wire::QpNumber> qp;

    bool operator==(const Key&) const = default;
  };

  DropRuns(EventLoop& loop, IncidentDesk& desk) : loop_(loop), desk_(desk) {}
  DropRuns(DropRuns&&) = delete;
  ~DropRuns() { Report(); }

  // `owner` is that of the QP, if the QP exists.
  void Add(Key key, uint32_t packets, const Process* owner = nullptr);

 private:
  struct Run {
    Key key;
    std::optional<Process> owner;
    uint64_t packets = 0;
    Time first, last;
  };

  void Report();

  EventLoop& loop_;
  IncidentDesk& desk_;
  std::vector<Run> runs_;
  EventLoop::Timeout report_{loop_, kNever, [this] { Report(); }};
};

}  // namespace verbsd::datapath
