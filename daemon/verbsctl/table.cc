#include "daemon/verbsctl/table.h"

#include <iostream>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

namespace verbsd::verbsctl {
namespace {

std::string FormatCell(const std::string& column, const Json& value) {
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

void PrintTable(const Json& rows) {
  if (rows.empty()) return;
  std::vector<std::string> lines(rows.size() + 1);
  for (const auto& [column, first] : rows.front().items()) {
    if (first.is_structured()) continue;
    std::vector<std::string> cells{
        absl::AsciiStrToUpper(absl::StrReplaceAll(column, {{"_", "-"}}))};
    for (const Json& row : rows) cells.push_back(FormatCell(column, row[column]));
    const auto width = static_cast<int>(std::ranges::max(cells, {}, &std::string::size).size());
    for (size_t i = 0; i < lines.size(); ++i) {
      absl::StrAppendFormat(&lines[i], "%*s  ", first.is_string() ? -width : width, cells[i]);
    }
  }
  for (const std::string& line : lines) {
    std::cout << absl::StripTrailingAsciiWhitespace(line) << '\n';
  }
}

void PrintSection(const Json& rows) {
  if (!rows.empty()) std::cout << '\n';
  PrintTable(rows);
}

void PrintOutline(const Json& object, int indent) {
  constexpr int kValueColumn = 40;
  for (const auto& [name, value] : object.items()) {
    const std::string label = std::string(indent, ' ') + FormatCell("", name);
    if (value.is_object()) {
      std::cout << label << '\n';
      PrintOutline(value, indent + 2);
    } else {
      std::cout << absl::StrFormat("%-*s %s\n", kValueColumn - 1, label, FormatCell(name, value));
    }
  }
}

}  // namespace verbsd::verbsctl
