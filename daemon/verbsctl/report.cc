#include "daemon/verbsctl/report.h"

#include <iostream>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include "daemon/verbsctl/connection.h"

namespace verbsd::verbsctl {
namespace {

std::string Cell(const std::string& column, const Json& value) {
  if (value.is_null()) return "unlimited";
  if (value.is_boolean()) return value ? "yes" : "no";
  if (value.is_number_float()) return absl::StrFormat("%.2f", value.get<double>());
  if (column.ends_with("qpn")) return absl::StrFormat("0x%x", value.get<uint32_t>());
  if (!value.is_string()) return value.dump();
  std::string text = value;
  std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
  return text.empty() ? "-" : text;
}

}  // namespace

Json Fetch(daemon::Topic topic) {
  const Mapping file = AskAbout(Connect(), topic);
  return Json::parse(file.bytes().begin(), file.bytes().end());
}

const Json& DeviceIn(const Json& devices, const std::string& name) {
  if (devices.contains(name)) return devices[name];
  std::string message = "there is no device '" + name + "'. The daemon serves:";
  for (const auto& device : devices.items()) message += " " + device.key();
  throw std::runtime_error(message);
}

Json RowsOf(const Json& objects, const char* column) {
  Json rows = Json::array();
  for (const auto& [name, fields] : objects.items()) {
    rows.emplace_back(Json{{column, name}}).update(fields);
  }
  return rows;
}

void PrintTable(const Json& rows) {
  if (rows.empty()) return;
  std::vector<std::string> lines(rows.size() + 1);
  for (const auto& [column, first] : rows.front().items()) {
    if (first.is_structured()) continue;
    std::vector<std::string> cells{
        absl::AsciiStrToUpper(absl::StrReplaceAll(column, {{"_", "-"}}))};
    for (const Json& row : rows) cells.push_back(Cell(column, row[column]));
    const auto width = static_cast<int>(std::ranges::max(cells, {}, &std::string::size).size());
    for (size_t i = 0; i < lines.size(); ++i) {
      absl::StrAppendFormat(&lines[i], "%*s  ", first.is_string() ? -width : width, cells[i]);
    }
  }
  for (const std::string& line : lines) {
    std::cout << absl::StripTrailingAsciiWhitespace(line) << '\n';
  }
}

void PrintOutline(const Json& object, int indent) {
  constexpr int kValueColumn = 40;
  for (const auto& [name, value] : object.items()) {
    const std::string label = std::string(indent, ' ') + Cell("", name);
    if (value.is_object()) {
      std::cout << label << '\n';
      PrintOutline(value, indent + 2);
    } else {
      std::cout << absl::StrFormat("%-*s %s\n", kValueColumn - 1, label, Cell(name, value));
    }
  }
}

void PrintJson(const Json& json) { std::cout << json.dump(2) << '\n'; }

}  // namespace verbsd::verbsctl
