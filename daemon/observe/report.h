#pragma once

#include <ctime>

#include "daemon/control/session.h"
#include "daemon/device/device.h"
#include "daemon/observe/recency.h"

namespace verbsd::daemon {

// The state that verbsctl and Prometheus report. All of it is public, except other users' usage.
struct Overview {
  const config::Settings& settings;
  const std::vector<config::DeviceSettings>& awaited;
  const Devices& devices;
  datapath::Workers& workers;
  const Quotas& quotas;
  ObjectCounts counts;
  uint64_t bad_requests;
  uint64_t shortages;
  const Recency& recency;
  std::time_t started;
  bool last_reload_succeeded;
};

// These return JSON for verbsctl.
std::string WriteReport(const Overview& overview, const Client& reader);
std::string WriteReport(const Listing& listing);

// Replies with a report in a memfd, since it is too large for one message. The file is emptied when
// the session ends.
std::unique_ptr<Session> SendReport(const std::string& report, const Client& reader,
                                    Exchange& exchange);

// Serves Topic::kCapture. It only sets the rings up, and verbsctl reads them itself.
std::unique_ptr<Session> StartCapture(datapath::Workers& workers, const Client& client,
                                      Exchange& exchange);

// Serves abi::Call::kProbePeer. The peer's port is the TCP port to try, or zero.
std::unique_ptr<Session> StartProbe(Device& device, const wire::IpAddress& source,
                                    const SocketAddress& peer, const Client& client);

}  // namespace verbsd::daemon
