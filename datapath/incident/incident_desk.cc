#include "datapath/incident/incident_desk.h"

namespace verbsd::datapath {

IncidentDesk::IncidentDesk(std::string device, EventLoop& control,
                           std::function<void(const Inquiry&)> investigate)
    : device_(std::move(device)),
      log_([this](Severity severity, const std::string& line) {
        Log(severity, device_, ": ", line);
      }),
      inquiries_(control, std::move(investigate)) {}

IncidentDesk::~IncidentDesk() {
  for (const Inquiry& inquiry : inquiries_.TakeAll()) FileUnprobed(inquiry);
  log_.Flush(kNever);
}

void IncidentDesk::Investigate(const Inquiry& inquiry) {
  constexpr size_t kMaxWaiting = 4096;
  if (inquiry.evidence.evident || !inquiries_.Post(inquiry, kMaxWaiting)) FileUnprobed(inquiry);
}

void IncidentDesk::FileUnprobed(const Inquiry& inquiry) {
  Conclude(inquiry, inquiry.evidence.evident.value_or(Cause::kUnanswered));
}

void IncidentDesk::Conclude(const Inquiry& inquiry, Cause cause) {
  Incident incident = inquiry.incident;
  incident.cause = cause;
  switch (inquiry.purpose) {
    case Inquiry::Purpose::kPrepare:
      return;
    case Inquiry::Purpose::kConfirmOneWay:
      if (cause != Cause::kOneWay && cause != Cause::kLocalFirewall) return;
      break;
    case Inquiry::Purpose::kExplainDelay:
      if (cause == Cause::kNotAccepted || cause == Cause::kUnanswered) {
        incident.severity = Severity::kInfo;
      }
      break;
    case Inquiry::Purpose::kExplain:
      break;
  }
  File(std::move(incident));
}

}  // namespace verbsd::datapath
