#pragma once

#include <list>
#include <memory>
#include <vector>

#include "daemon/diagnosis/peer_probe.h"
#include "daemon/net/interface.h"
#include "datapath/incident/incident_desk.h"

namespace verbsd::daemon {

// Finds out why a peer of one device does not answer. It probes each peer once, however many QPs
// and connections are waiting for it, and then files their incidents.
class Investigator {
 public:
  Investigator(Interface& interface, datapath::IncidentDesk& desk)
      : interface_(interface), desk_(desk) {}
  Investigator(Investigator&&) = delete;
  ~Investigator();

  // A RoCE device calls this. Otherwise only TCP is tried.
  void UseRoce(ProbePort& port) { roce_ = &port; }
  ProbePort* roce() const { return roce_; }

  // `is_local` says that the peer is on this host, so that there is no path to probe.
  void Investigate(const datapath::Inquiry& inquiry, bool is_local);

 private:
  struct Case {
    wire::IpAddress peer;
    std::unique_ptr<PeerProbe> probe;
    Time finished{};
    std::vector<datapath::Inquiry> inquiries;
  };

  std::optional<Cause> FindLocalCause(const Evidence& evidence, bool is_local) const;
  Case* CaseFor(const datapath::Inquiry& inquiry);
  bool Covers(const PeerProbe& probe, const Evidence& evidence) const;
  void Close(Case& finished);
  void Conclude(const datapath::Inquiry& inquiry, Cause cause);

  Interface& interface_;
  datapath::IncidentDesk& desk_;
  ProbePort* roce_ = nullptr;
  std::list<Case> cases_;
};

}  // namespace verbsd::daemon
