#include <sys/stat.h>

#include <iomanip>
#include <iostream>

#include <nlohmann/json.hpp>

#include "daemon/verbsctl/commands.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::verbsctl {
namespace {

using Json = nlohmann::ordered_json;

Json FetchReport() {
  const abi::DirName dir = abi::FindRuntimeDir();
  const UniqueFd connection(
      CheckCall(abi::Connect(dir.data()), std::string("no daemon answers in ") + dir.data()));
  const UniqueFd file = Ask(connection, abi::Call::kReport);
  struct stat status {};
  CheckCall(fstat(file.get(), &status), "reading the report");
  std::string text(static_cast<size_t>(status.st_size), '\0');
  CheckCall(pread(file.get(), text.data(), text.size(), 0), "reading the report");
  return Json::parse(text);
}

void PrintOutline(const Json& object, int indent) {
  constexpr int kValueColumn = 40;
  for (const auto& [name, value] : object.items()) {
    std::cout << std::string(indent, ' ');
    if (value.is_object()) {
      std::cout << name << '\n';
      PrintOutline(value, indent + 2);
    } else {
      std::cout << std::left << std::setw(kValueColumn - indent) << name
                << (value.is_string() ? value.get<std::string>() : value.dump()) << '\n';
    }
  }
}

}  // namespace

int Show(const std::string& part, Arguments arguments) {
  const bool json = arguments.size() == 1 && arguments.front() == std::string("--json");
  if (!json && !arguments.empty()) throw UsageError(part + " takes only --json");
  const Json shown = FetchReport().at(part);
  if (json) {
    std::cout << shown.dump(2) << '\n';
  } else {
    PrintOutline(shown, 0);
  }
  return 0;
}

}  // namespace verbsd::verbsctl
