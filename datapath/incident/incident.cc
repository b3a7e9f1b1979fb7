#include "datapath/incident/incident.h"

#include <vector>

#include <absl/strings/str_join.h>

#include "datapath/incident/causes.h"

namespace verbsd::datapath {

std::string Incident::Describe() const {
  std::vector<std::string> parts{process ? process->name : "", subject, event,
                                 finding.empty() ? TextOf(cause).finding : finding};
  std::erase(parts, "");
  return absl::StrJoin(parts, ": ");
}

std::string Incident::Remedy() const { return remedy ? *remedy : TextOf(cause).RemedyFor(peer); }

std::string DropSubject(uint64_t packets, const std::optional<wire::IpAddress>& sender,
                        std::optional<wire::QpNumber> qp) {
  std::string subject = absl::StrCat("dropped ", packets, packets == 1 ? " packet" : " packets");
  if (sender)
    subject += " from " + (sender->is_unspecified() ? "other senders" : sender->ToString());
  if (qp) absl::StrAppend(&subject, " for QP 0x", absl::Hex(ToInteger(*qp)));
  return subject;
}

}  // namespace verbsd::datapath
