#pragma once

#include <atomic>

#include "datapath/incident/incident_log.h"
#include "datapath/os/message_queue.h"

namespace verbsd::datapath {

// Where any thread reports what goes wrong on one device.
class IncidentDesk {
 public:
  // `investigate` runs on `control`, and must file each inquiry's incident in the end.
  IncidentDesk(const std::string& device, EventLoop& control,
               std::function<void(const Inquiry&)> investigate)
      : log_([device](Severity severity, const std::string& line) {
          Log(severity, device, ": ", line);
        }),
        inquiries_(control, std::move(investigate)) {}
  IncidentDesk(IncidentDesk&&) = delete;
  ~IncidentDesk() {
    for (const Inquiry& inquiry : inquiries_.TakeAll()) FileUnprobed(inquiry);
    log_.Flush(kNever);
  }

  IncidentLog& log() { return log_; }
  // The QPs whose oldest WR has made no progress for some seconds.
  std::atomic<uint32_t>& stalled_qps() { return stalled_qps_; }

  void File(Incident incident) { log_.File(Now(), std::move(incident)); }

  void Investigate(const Inquiry& inquiry) {
    constexpr size_t kMaxWaiting = 1024;
    if (inquiry.evidence.evident || !inquiries_.Post(inquiry, kMaxWaiting)) FileUnprobed(inquiry);
  }
  void FileUnprobed(const Inquiry& inquiry) {
    Conclude(inquiry, inquiry.evidence.evident.value_or(Cause::kUnanswered));
  }
  void Conclude(const Inquiry& inquiry, Cause cause) {
    using enum Inquiry::Purpose;
    const bool is_sound = cause == inquiry.evidence.by_elimination || cause == Cause::kUnanswered;
    if (inquiry.purpose == kPrepare || (inquiry.purpose == kIgnoreSoundPath && is_sound)) return;
    Incident incident = inquiry.incident;
    incident.cause = cause;
    if (inquiry.purpose == kWarnOfBadPath && is_sound) incident.severity = Severity::kInfo;
    File(std::move(incident));
  }

 private:
  IncidentLog log_;
  MessageQueue<Inquiry> inquiries_;
  std::atomic<uint32_t> stalled_qps_ = 0;
};

}  // namespace verbsd::datapath
