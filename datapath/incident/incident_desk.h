#pragma once

#include <atomic>

#include "datapath/incident/incident_log.h"
#include "datapath/os/message_queue.h"

namespace verbsd::datapath {

// Where any thread reports what goes wrong on one device.
class IncidentDesk {
 public:
  // `investigate` runs on `control`, and must file each inquiry's incident in the end.
  IncidentDesk(std::string device, EventLoop& control,
               std::function<void(const Inquiry&)> investigate);
  IncidentDesk(IncidentDesk&&) = delete;
  ~IncidentDesk();

  const std::string& device() const { return device_; }
  IncidentLog& log() { return log_; }
  // The QPs whose oldest WR has made no progress for some seconds.
  std::atomic<uint32_t>& stalled_qps() { return stalled_qps_; }

  void File(Incident incident) { log_.File(Now(), std::move(incident)); }

  void Investigate(const Inquiry& inquiry);
  // These file the inquiry's incident, if its purpose calls for that.
  void Conclude(const Inquiry& inquiry, Cause cause);
  void FileUnprobed(const Inquiry& inquiry);

 private:
  const std::string device_;
  IncidentLog log_;
  MessageQueue<Inquiry> inquiries_;
  std::atomic<uint32_t> stalled_qps_ = 0;
};

}  // namespace verbsd::datapath
