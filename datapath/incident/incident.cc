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

}  // namespace verbsd::datapath
