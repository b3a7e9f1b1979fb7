#include "daemon/observe/report.h"

#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "config/version.h"
#include "datapath/incident/causes.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

using Json = nlohmann::ordered_json;

Json Values(const Device& device, const auto& counters) {
  Json values;
  counters.ForEach([&](const CounterInfo& info, uint64_t value) {
    if (device.Reports(info)) values[info.name] = value;
  });
  return values;
}

Json Status(Device& device) {
  const datapath::InterfaceState& state = device.interface().state();
  Json gids = Json::object();
  for (size_t i = 0; i < state.gids.size(); ++i) {
    if (!state.gids[i].is_unspecified()) gids[std::to_string(i)] = state.gids[i].ToString();
  }
  Json hazards = Json::array();
  if (device.transport() == config::Transport::kRoce) {
    for (const Hazard& hazard : device.interface().FindHazards()) {
      hazards.push_back({{"finding", hazard.finding}, {"remedy", hazard.remedy}});
    }
  }
  return {{"number", device.id()},
          {"netdev", device.interface().name()},
          {"transport", config::NameOf(device.transport())},
          {"link", config::NameOf(device.link_kind())},
          {"state", device.is_up() ? "up" : "down"},
          {"mtu", state.active_mtu},
          {"stalled_qps", device.incidents().stalled_qps().load()},
          {"gids", gids},
          {"hazards", hazards}};
}

Json Loads(const Overview& overview) {
  Json loads = Json::array();
  for (const auto& worker : overview.workers) {
    const datapath::LoadMeter::Reading load = worker.load().Read();
    loads.push_back({{"worker", worker.index()},
                     {"poll", config::NameOf(overview.settings.poll_context)},
                     {"contexts", worker.context_count()},
                     {"busy_seconds", std::chrono::duration<double>(load.busy).count()},
                     {"bursts", load.bursts},
                     {"sleeps", load.sleeps}});
  }
  return loads;
}

Json Limits(const Quotas& quotas, uid_t reader) {
  const auto limit = [](uint64_t most) { return most == config::kUnlimited ? Json() : Json(most); };
  const auto own = quotas.used_by_user().find(reader);
  Json limits;
  for (size_t i = 0; i < config::kResources.size(); ++i) {
    limits[config::kResources[i].name] = {
        {"yours", own != quotas.used_by_user().end() ? own->second[i] : 0},
        {"per_user", limit(quotas.limits().per_user[i])},
        {"used", quotas.used()[i]},
        {"overall", limit(quotas.limits().overall[i])},
        {"refused", quotas.refusals()[i]}};
  }
  return limits;
}

double SecondsSince(Time then) { return std::chrono::duration<double>(Now() - then).count(); }

// An incident that names neither a process nor a peer is as public as the counter behind it.
bool MaySee(const Client& reader, const datapath::Incident& incident) {
  if (reader.is_operator()) return true;
  return incident.process ? incident.process->uid == reader.uid : incident.peer.is_unspecified();
}

Json Incidents(Device& device, const Client& reader) {
  Json incidents = Json::array();
  for (const datapath::IncidentLog::Entry& entry : device.incidents().log().Warnings()) {
    const datapath::Incident& incident = entry.incident;
    Json& row = incidents.emplace_back(Json{{"seconds_ago", SecondsSince(entry.last)}});
    if (!MaySee(reader, incident)) continue;
    row.update({{"count", entry.count},
                {"cause", datapath::TextOf(incident.cause).name},
                {"peer", incident.peer.is_unspecified() ? "" : incident.peer.ToString()},
                {"finding", incident.Describe()},
                {"remedy", incident.Remedy()}});
  }
  return incidents;
}

std::string AsText(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json Shown(const auto& value) { return value; }
Json Shown(const Constant& constant) { return constant.name; }
Json Shown(const SocketAddress& address) { return address.ToString(); }
Json Shown(const CounterValues& counters) {
  Json values = Json::object();
  for (const auto& [counter, value] : counters) values[NameOf(counter)] = value;
  return values;
}

// A listing can have millions of rows, and a Json takes ten times the memory of its text.
void AppendRow(std::string* text, const Row& row) {
  Json fields;
  for (const auto& field : row) {
    std::visit([&](const auto& value) { fields[field.first] = Shown(value); }, field.second);
  }
  *text += AsText(fields);
}

}  // namespace

std::string WriteReport(const Overview& overview, const Client& reader) {
  Json status{{"version", VERBSD_VERSION},
              {"commit", config::kCommit},
              {"pid", getpid()},
              {"private", overview.settings.is_private},
              {"uptime_seconds", std::time(nullptr) - overview.started},
              {"config", overview.settings.file},
              {"last_reload_succeeded", overview.last_reload_succeeded},
              {"log_level", config::LogLevelName(overview.settings.log_level)},
              {"metrics", overview.settings.metrics.listen},
              {"bad_requests", overview.bad_requests},
              {"shortages", overview.shortages},
              {"log_lines_lost", LostLogLines()},
              {"resources", overview.counts},
              {"devices", Json::object()},
              {"awaited", Json::object()},
              {"workers", Loads(overview)},
              {"limits", Limits(overview.quotas, reader.uid)}};
  for (const auto& device : overview.awaited) status["awaited"][device.name] = device.netdev;
  Json counters = Json::object(), incidents = Json::object(), last_rose = Json::object();
  for (const auto& [name, total] : overview.recency.totals()) {
    last_rose[name] = SecondsSince(total.rose);
  }
  for (const auto& device : overview.devices) {
    const datapath::Counters totals = device->ReadCounters();
    status["devices"][device->name()] = Status(*device);
    counters[device->name()] = {{"device", Values(*device, totals.device)},
                                {"ports", {{"1", Values(*device, totals.port)}}}};
    incidents[device->name()] = Incidents(*device, reader);
  }
  return AsText({{"status", status},
                 {"counters", counters},
                 {"incidents", incidents},
                 {"seconds_since_rise", last_rose}});
}

std::string WriteReport(const Listing& listing) {
  const auto table = [](const std::vector<Row>& rows) {
    return absl::StrJoin(rows, ",", AppendRow);
  };
  return absl::StrCat(R"({"qp":[)", table(listing.qps), R"(],"cq":[)", table(listing.cqs),
                      R"(],"mr":[)", table(listing.mrs), R"(],"cm_id":[)", table(listing.cm_ids),
                      "]}");
}

}  // namespace verbsd::daemon
