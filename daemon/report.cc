#include "daemon/report.h"

#include <nlohmann/json.hpp>

namespace verbsd::daemon {
namespace {

using Json = nlohmann::ordered_json;

Json Values(const auto& counters) {
  Json values;
  counters.ForEach([&](const CounterInfo& info, uint64_t value) { values[info.name] = value; });
  return values;
}

Json Status(const Device& device) {
  const datapath::PortState& state = device.state();
  Json gids = Json::object();
  for (size_t i = 0; i < state.gids.size(); ++i) {
    if (!state.gids[i].is_unspecified()) gids[std::to_string(i)] = state.gids[i].ToString();
  }
  return {{"netdev", device.netdev()},
          {"transport", device.is_iwarp() ? "iwarp" : "roce"},
          {"link", config::NameOf(device.link_kind())},
          {"state", state.up ? "up" : "down"},
          {"mtu", state.active_mtu},
          {"gids", gids}};
}

}  // namespace

UniqueFd WriteReport(const Devices& devices, const Census& census, uint64_t bad_requests) {
  Json report{{"status",
               {{"version", VERBSD_VERSION},
                {"pid", getpid()},
                {"bad_requests", bad_requests},
                {"resources", census},
                {"devices", Json::object()}}},
              {"counters", Json::object()}};
  for (const auto& device : devices) {
    const Device::Totals totals = device->ReadCounters();
    report["status"]["devices"][device->name()] = Status(*device);
    Json& counters = report["counters"][device->name()];
    counters["device"] = Values(totals.device);
    counters["ports"]["1"] = Values(totals.port);
  }

  const std::string text = report.dump(-1, ' ', false, Json::error_handler_t::replace);
  UniqueFd file(CheckCall(memfd_create("verbsd-report", MFD_CLOEXEC), "writing a report"));
  CheckCall(pwrite(file.get(), text.data(), text.size(), 0), "writing a report");
  return file;
}

}  // namespace verbsd::daemon
