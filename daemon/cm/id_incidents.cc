#include "daemon/cm/channel.h"
#include "daemon/cm/id.h"
#include "daemon/cm/service.h"

// How an id reports a connection that fails, or that takes too long.
namespace verbsd::daemon {

using datapath::Incident;
using datapath::Inquiry;

constexpr Duration kAnswerPatience = std::chrono::seconds(3);

Incident CmId::NewIncident(Cause cause, std::string finding) const {
  const std::string peer = destination().ToString();
  return {.kind = Incident::Kind::kConnection,
          .cause = cause,
          .process = channel_->client().process(),
          .peer = destination().ip,
          .subject = is_passive_ ? absl::StrCat("a connection from ", peer, " to port ",
                                                binding_.address.port)
                                 : "rdma_connect to " + peer,
          .finding = std::move(finding)};
}

void CmId::Report(Incident incident) const { local_.device->incidents().File(std::move(incident)); }

void CmId::Investigate(Inquiry::Purpose purpose, const char* event, Evidence evidence) const {
  if (service_.faults().Partitions(channel_->client(), *local_.device, destination().ip)) {
    evidence.evident = Cause::kInjected;
  }
  Incident incident = NewIncident(Cause::kUnanswered);
  incident.event = event;
  local_.device->incidents().Investigate({purpose, std::move(incident), evidence, local_.gid});
}

void CmId::ReportTimeout(const Evidence& evidence) const {
  Investigate(Inquiry::Purpose::kExplain, "UNREACHABLE", evidence);
}

// The CM goes on trying for up to a minute, and most programs and people give up sooner.
void CmId::WatchForAnswer() {
  overdue_.emplace(service_.loop(), Now() + kAnswerPatience, [this] {
    const auto evidence = connection_ != nullptr ? connection_->DescribeWait() : std::nullopt;
    if (evidence) Investigate(Inquiry::Purpose::kExplainDelay, "no answer for 3 s", *evidence);
  });
}

bool CmId::is_overdue() const { return Now() - connecting_since_ >= kAnswerPatience; }

// A program that closes an id at once has changed its mind, and one that waits first has timed out.
void CmId::ReportAbandoned() const {
  constexpr Duration kShortestTimeout = std::chrono::milliseconds(400);
  const std::optional<Evidence> evidence = connection_->DescribeWait();
  if (!evidence) {
    if (is_passive_) ReportRejection("it was closed without an answer");
  } else if (Now() - evidence->since >= kShortestTimeout) {
    Investigate(is_overdue() ? Inquiry::Purpose::kExplain : Inquiry::Purpose::kExplainDelay,
                "given up", *evidence);
  }
}

// Programs reject on purpose, as when two of them connect to each other at once.
void CmId::ReportRejection(std::string finding) const {
  Incident incident = NewIncident(Cause::kRejected, std::move(finding));
  incident.severity = Severity::kInfo;
  Report(std::move(incident));
}

// A call on a connection that has already failed only echoes that failure.
void CmId::ReportRefusal(const char* call, const std::system_error& refusal) const {
  if (!peer_ || local_.device == nullptr || connection_state_ != nullptr) return;
  Incident incident = NewIncident(Cause::kMisuse, refusal.what());
  if (dynamic_cast<const LimitReached*>(&refusal) != nullptr) incident.cause = Cause::kLimit;
  incident.event = absl::StrCat(call, " was refused");
  Report(std::move(incident));
}

void CmId::ReportUnresolved(Cause cause, std::string finding) const {
  Incident incident = NewIncident(cause, std::move(finding));
  incident.subject = "rdma_resolve_addr to " + destination().ip.ToString();
  // With no route there is no device either, so the first that the program could use stands in.
  const auto stands_in = [&](const auto& device) {
    return local_.device != nullptr ? device.get() == local_.device : MayUse(*device);
  };
  const auto device = std::ranges::find_if(service_.devices(), stands_in);
  if (device == service_.devices().end()) return Log(Severity::kWarning, incident.Describe());
  (*device)->incidents().File(std::move(incident));
}

void CmId::ReportTurnedAway(Device& device, const SocketAddress& peer, Cause cause,
                            std::string finding, Severity severity) const {
  device.incidents().File({.kind = Incident::Kind::kConnection,
                           .cause = cause,
                           .severity = severity,
                           .process = channel_->client().process(),
                           .peer = peer.ip,
                           .subject = absl::StrCat("a connection from ", peer.ToString(),
                                                   " to port ", binding_.address.port),
                           .finding = std::move(finding)});
}

}  // namespace verbsd::daemon
