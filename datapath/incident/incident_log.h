#pragma once

#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "datapath/incident/incident.h"

namespace verbsd::datapath {

// Writes one device's incidents to the log, and keeps the recent ones for `verbsctl doctor`. Any
// thread may call it.
//
// Clients and peers can cause incidents at will. So repeats are summed up at growing intervals, and
// each user has a budget of lines for each kind of incident. A flood then hides nothing else.
class IncidentLog {
 public:
  static constexpr Duration kMemory = std::chrono::hours(1);
  static constexpr size_t kEntriesPerLedger = 32;
  static constexpr unsigned kBurstOfLines = 30;
  static constexpr Duration kTimePerLine = std::chrono::seconds(10);

  struct Entry {
    Incident incident;  // The latest of the repeats.
    Time last{};
    uint64_t count = 0;
    uint64_t unlogged = 0;
    Time summary_due{};
    Duration summary_interval = kTimePerLine;
  };

  using Output = std::function<void(Severity, const std::string&)>;
  explicit IncidentLog(Output output) : output_(std::move(output)) {}

  void File(Time now, Incident incident);
  // Writes the summaries that are due, and forgets old incidents. With kNever, all are due.
  void Flush(Time now);

  // Returns the warnings, oldest first.
  std::vector<Entry> Warnings() const;
  uint64_t warning_count(Incident::Kind kind) const;

 private:
  // One user's incidents of one kind and severity. Those of no process count as a user's.
  struct Ledger {
    std::list<Entry> entries;  // The one that has happened last is at the end.
    Time spent_until{};        // The budget is whole again by then.
    uint64_t left_out = 0;     // The incidents that were forgotten with no line.

    bool TrySpendLine(Time now);
  };
  using LedgerKey = std::tuple<std::optional<uid_t>, Incident::Kind, Severity>;

  Ledger& LedgerFor(const Incident& incident);
  void WriteIfDue(Time now, Ledger& ledger, Entry& entry);

  const Output output_;
  mutable std::mutex mutex_;
  std::map<LedgerKey, Ledger> ledgers_;
  std::array<uint64_t, Incident::kKindNames.size()> warning_counts_{};
};

}  // namespace verbsd::datapath
