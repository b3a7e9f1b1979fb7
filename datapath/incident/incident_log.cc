#include "datapath/incident/incident_log.h"

#include <algorithm>

#include "datapath/incident/causes.h"

namespace verbsd::datapath {
namespace {

constexpr size_t kMaxLedgers = 256;
constexpr Duration kLongestSummaryInterval = std::chrono::minutes(10);

bool IsRepeat(const Incident& a, const Incident& b) {
  const auto pid = [](const Incident& of) { return of.process ? of.process->pid : 0; };
  return pid(a) == pid(b) && a.peer == b.peer && a.cause == b.cause && a.event == b.event &&
         a.finding == b.finding;
}

}  // namespace

// This is a token bucket, in the form of the generic cell rate algorithm.
bool IncidentLog::Ledger::TrySpendLine(Time now) {
  if (now == kNever) return true;
  const Time after = std::max(spent_until, now) + kTimePerLine;
  if (after - now > kBurstOfLines * kTimePerLine) return false;
  spent_until = after;
  return true;
}

IncidentLog::Ledger& IncidentLog::LedgerFor(const Incident& incident) {
  LedgerKey key{incident.process ? std::optional(incident.process->uid) : std::nullopt,
                incident.kind, incident.severity};
  if (ledgers_.size() >= kMaxLedgers && !ledgers_.contains(key)) std::get<0>(key).reset();
  return ledgers_[key];
}

void IncidentLog::File(Time now, Incident incident) {
  const std::lock_guard lock(mutex_);
  if (incident.severity <= Severity::kWarning)
    ++warning_counts_[static_cast<size_t>(incident.kind)];
  Ledger& ledger = LedgerFor(incident);
  std::list<Entry>& entries = ledger.entries;
  const auto known = std::ranges::find_if(
      entries, [&](const Entry& entry) { return IsRepeat(entry.incident, incident); });
  if (known != entries.end()) {
    entries.splice(entries.end(), entries, known);
  } else {
    if (entries.size() == kEntriesPerLedger) {
      ledger.left_out += entries.front().unlogged;
      entries.pop_front();
    }
    entries.emplace_back();
  }
  Entry& entry = entries.back();
  // After a long quiet, the incident is news again.
  if (entry.unlogged == 0 && now - entry.last > kLongestSummaryInterval) entry = {};
  entry.incident = std::move(incident);
  entry.last = now;
  ++entry.count;
  ++entry.unlogged;
  WriteIfDue(now, ledger, entry);
}

void IncidentLog::WriteIfDue(Time now, Ledger& ledger, Entry& entry) {
  if (entry.unlogged == 0 || now < entry.summary_due || !ledger.TrySpendLine(now)) return;
  const Incident& incident = entry.incident;
  const std::string remedy = incident.Remedy();
  std::string line = absl::StrCat(incident.Describe(), remedy.empty() ? "" : ": ", remedy, " [",
                                  TextOf(incident.cause).name, "]");
  if (entry.unlogged > 1) absl::StrAppend(&line, " (the last of ", entry.unlogged, " like it)");
  output_(incident.severity, line);
  entry.unlogged = 0;
  if (now == kNever) return;
  entry.summary_due = now + entry.summary_interval;
  entry.summary_interval = std::min(2 * entry.summary_interval, kLongestSummaryInterval);
}

void IncidentLog::Flush(Time now) {
  const std::lock_guard lock(mutex_);
  for (auto& [key, ledger] : ledgers_) {
    const auto& [uid, kind, severity] = key;
    if (ledger.left_out != 0 && ledger.TrySpendLine(now)) {
      output_(severity,
              absl::StrCat(std::exchange(ledger.left_out, 0), " more incidents of the kind '",
                           Incident::kKindNames[static_cast<size_t>(kind)],
                           "' were left out of this log"));
    }
    for (Entry& entry : ledger.entries) WriteIfDue(now, ledger, entry);
    ledger.entries.remove_if([&](const Entry& entry) { return now - entry.last > kMemory; });
  }
  std::erase_if(ledgers_, [](const auto& each) { return each.second.entries.empty(); });
}

std::vector<IncidentLog::Entry> IncidentLog::Warnings() const {
  const std::lock_guard lock(mutex_);
  std::vector<Entry> warnings;
  for (const auto& [key, ledger] : ledgers_) {
    std::ranges::copy_if(ledger.entries, std::back_inserter(warnings), [](const Entry& entry) {
      return entry.incident.severity <= Severity::kWarning;
    });
  }
  std::ranges::sort(warnings, {}, &Entry::last);
  return warnings;
}

uint64_t IncidentLog::warning_count(Incident::Kind kind) const {
  const std::lock_guard lock(mutex_);
  return warning_counts_[static_cast<size_t>(kind)];
}

}  // namespace verbsd::datapath
