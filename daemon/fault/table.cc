#include "daemon/fault/table.h"

#include <pwd.h>

#include <absl/strings/numbers.h>
#include <nlohmann/json.hpp>

#include "config/values.h"
#include "daemon/fault/spec_parser.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

using datapath::Fault;
using datapath::FaultSpec;

constexpr ptrdiff_t kMaxFaultsOfUser = 64;

FaultSpec ParseOrRefuse(const std::string& text) {
  try {
    return ParseFaultSpec(text);
  } catch (const config::BadValue& error) {
    Refuse(EINVAL, "the SPEC ", error.what());
  }
}

// Returns nothing for all users. An operator who names a process or a QP has said whose it is.
std::optional<uid_t> ChooseVictim(const Client& client, const FaultSpec& spec) {
  if (!spec.user) {
    if (client.is_operator() && (spec.pid || spec.qp || client.run)) return std::nullopt;
    return client.uid;
  }
  // This comes first, since to look a name up could keep the thread waiting for a directory.
  if (!client.is_operator()) Refuse(EPERM, "only root and the daemon's user may name a user");
  if (spec.user == "all") return std::nullopt;
  if (uid_t number = 0; absl::SimpleAtoi(*spec.user, &number)) return number;
  const passwd* account = getpwnam(spec.user->c_str());
  if (account == nullptr) Refuse(EINVAL, "there is no user '", *spec.user, "'");
  return account->pw_uid;
}

void RequireDevice(const Devices& devices, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& device : devices) names.push_back(device->name());
  if (std::ranges::count(names, name) != 0) return;
  Refuse(ENODEV, "there is no device '", name, "'",
         names.empty() ? "" : ": the nearest is " + config::Nearest(name, names));
}

const char* StateName(const Fault& fault) {
  const FaultSpec& spec = fault.spec();
  if (!spec.is_outage() && fault.has_had_its_turn()) return "over";
  return std::array{"scheduled", "armed", "active", "over"}[static_cast<size_t>(fault.state())];
}

}  // namespace

bool FaultTable::Entry::Covers(const Client& client, const Device* device) const {
  const FaultSpec& spec = fault->spec();
  return victim.value_or(client.uid) == client.uid && spec.pid.value_or(client.pid) == client.pid &&
         (!spec.device || (device != nullptr && device->name() == spec.device)) &&
         (!owner.run || (client.run && client.run->IsWithin(*owner.run)));
}

FaultTable::FaultTable(EventLoop& loop, const Devices& devices, std::function<void()> after_strike)
    : loop_(loop),
      devices_(devices),
      after_strike_(std::move(after_strike)),
      triggers_(loop, std::bind_front(&FaultTable::OnTrigger, this)) {}

uint32_t FaultTable::Add(const Client& client, const std::string& text, uint64_t salt) {
  FaultSpec spec = ParseOrRefuse(text);
  const std::optional<uid_t> victim = ChooseVictim(client, spec);
  if (spec.device) RequireDevice(devices_, *spec.device);
  const auto owner_of = [](const auto& entry) { return entry.second.owner.uid; };
  if (std::ranges::count(entries_, client.uid, owner_of) == kMaxFaultsOfUser) {
    Refuse(ENOSPC, "a user may have only ", kMaxFaultsOfUser,
           " faults: see `verbsctl fault clear`");
  }
  constexpr int64_t kEntryBytes = 4096;
  Charge memory = client.ChargeFor(Resource::kObjectMemory,
                                   spec.delays_packets() ? Fault::kMaxHeldBytes : kEntryBytes);
  spec.seed = spec.seed.value_or(Random()) + salt;

  Entry& entry = entries_[++last_id_];
  const uint32_t id = last_id_;
  entry.fault = std::make_shared<Fault>(id, spec, triggers_);
  entry.text = text;
  entry.owner = client;
  entry.victim = victim;
  entry.memory = std::move(memory);
  Log(Severity::kInfo, "uid ", client.uid, " added fault ", id, ", with seed ", *spec.seed, ": ",
      text);
  if (spec.after == Duration{}) {
    Start(entry);
  } else {
    entry.start.emplace(loop_, Now() + spec.after, [this, &entry] { Start(entry); });
  }
  return id;
}

// An event that finds nothing to strike yet waits for the first WR.
void FaultTable::Start(Entry& entry) {
  const FaultSpec& spec = entry.fault->spec();
  const bool awaits_wr = spec.nth || spec.opcode;
  if (spec.kind == FaultSpec::Kind::kEvent) {
    Enter(entry, !awaits_wr && Strike(entry, std::nullopt) ? State::kOver : State::kArmed);
  } else {
    Enter(entry, spec.is_outage() && awaits_wr ? State::kArmed : State::kActive);
  }
}

void FaultTable::OnTrigger(const Fault::Trigger& trigger) {
  const auto found = entries_.find(trigger.fault);
  if (found == entries_.end() || found->second.fault->state() == State::kOver) return;
  Entry& entry = found->second;
  if (entry.fault->state() == State::kActive) return Enter(entry, State::kOver);
  if (entry.fault->spec().is_outage()) return Enter(entry, State::kActive);
  Strike(entry, trigger.qp);
  Enter(entry, State::kOver);
}

bool FaultTable::Strike(Entry& entry, std::optional<wire::QpNumber> qp) {
  for (Target& target : targets_) {
    if (!entry.Covers(target.client(), &target.device())) continue;
    for (size_t struck = target.Strike(entry.fault->spec(), qp); struck > 0; --struck) {
      entry.fault->CountHit();
      target.device().Count(DeviceCounter::kFaultEvents);
    }
  }
  after_strike_();
  return entry.fault->hits() != 0;
}

// An outage lasts from the WR that sets it off.
void FaultTable::Enter(Entry& entry, State state) {
  const FaultSpec& spec = entry.fault->spec();
  entry.fault->set_state(state);
  if (spec.lasts &&
      state == (spec.kind == FaultSpec::Kind::kEvent ? State::kArmed : State::kActive)) {
    entry.end.emplace(loop_, Now() + *spec.lasts, [this, &entry] { Enter(entry, State::kOver); });
  }
  for (Target& target : targets_) {
    if (entry.Covers(target.client(), &target.device())) target.SetFaults(Covering(target));
  }
}

void FaultTable::Clear(const Client& client, uint64_t id) {
  const size_t before = entries_.size();
  RemoveIf([&](const Entry& entry) {
    return id == 0 ? client.uid == entry.owner.uid && !entry.owner.run
                   : entry.fault->id() == id && client.MaySee(entry.owner);
  });
  if (id != 0 && entries_.size() == before) Refuse(ENOENT, "you have no fault ", id);
}

void FaultTable::OnRunEnded(const TestRun& run) {
  RemoveIf([&](const Entry& entry) { return entry.owner.run.get() == &run; });
}

void FaultTable::RemoveIf(const std::function<bool(const Entry&)>& is_chosen) {
  std::vector<decltype(entries_)::node_type> removed;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (!is_chosen(entry->second)) continue;
    entry->second.fault->set_state(State::kOver);
    removed.push_back(entries_.extract(entry));
  }
  for (Target& target : targets_) {
    const auto covered = [&](const auto& node) {
      return node.mapped().Covers(target.client(), &target.device());
    };
    if (std::ranges::any_of(removed, covered)) target.SetFaults(Covering(target));
  }
}

// A user also sees an operator's faults that cover that user, unless they may name another's QP.
std::string FaultTable::Report(const Client& reader) const {
  nlohmann::ordered_json rows = nlohmann::ordered_json::array();
  for (const auto& [id, entry] : entries_) {
    const FaultSpec& spec = entry.fault->spec();
    const bool is_for_reader =
        entry.victim ? entry.victim == reader.uid : !spec.pid && !spec.qp && !entry.owner.run;
    if (!reader.MaySee(entry.owner) && !is_for_reader) continue;
    rows.push_back({{"id", id},
                    {"uid", entry.owner.uid},
                    {"state", StateName(*entry.fault)},
                    {"hits", entry.fault->hits()},
                    {"seed", spec.seed.value_or(0)},
                    {"of_run", entry.owner.run != nullptr},
                    {"spec", entry.text}});
  }
  return rows.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

void FaultTable::AddTarget(Target& target) {
  targets_.push_back(target);
  if (!empty()) target.SetFaults(Covering(target));
}

datapath::Faults FaultTable::Covering(const Target& target) const {
  datapath::Faults faults;
  for (const auto& [id, entry] : entries_) {
    const State state = entry.fault->state();
    if ((state == State::kArmed || state == State::kActive) &&
        entry.Covers(target.client(), &target.device())) {
      faults.push_back(entry.fault);
    }
  }
  return faults;
}

int FaultTable::ErrorOfCall(const Client& client, Device* device, std::string_view call) {
  int error = 0;
  for (auto& [id, entry] : entries_) {
    Fault& fault = *entry.fault;
    if (fault.state() != State::kActive || fault.spec().call != call ||
        !entry.Covers(client, device) || !fault.TakeTurn()) {
      continue;
    }
    error = fault.spec().error;
    fault.CountHit();
    if (fault.has_had_its_turn()) Enter(entry, State::kOver);
  }
  if (device == nullptr && !devices_.empty()) device = devices_.front().get();
  if (error != 0 && device != nullptr) device->Count(DeviceCounter::kFaultCalls);
  return error;
}

bool FaultTable::IsPortDown(const Client& client, const Device& device) const {
  return std::ranges::any_of(entries_, [&](const auto& numbered) {
    const Entry& entry = numbered.second;
    return entry.fault->spec().kind == FaultSpec::Kind::kPortDown &&
           entry.fault->state() == State::kActive && entry.Covers(client, &device);
  });
}

datapath::Fault* FaultTable::FindOutage(const Client& client, const Device& device,
                                        const wire::IpAddress& peer,
                                        std::optional<verbs::Direction> direction) const {
  for (const auto& [id, entry] : entries_) {
    const FaultSpec& spec = entry.fault->spec();
    if (spec.is_outage() && entry.fault->state() == State::kActive && !spec.qp &&
        spec.AimsAt(peer) && (!direction || !spec.direction || direction == spec.direction) &&
        entry.Covers(client, &device)) {
      return entry.fault.get();
    }
  }
  return nullptr;
}

bool FaultTable::Loses(const Client& client, Device& device, const wire::IpAddress& peer,
                       std::optional<verbs::Direction> direction) {
  datapath::Fault* outage = FindOutage(client, device, peer, direction);
  if (outage == nullptr) return false;
  outage->CountHit();
  device.Count(DeviceCounter::kFaultPartitioned);
  return true;
}

}  // namespace verbsd::daemon
