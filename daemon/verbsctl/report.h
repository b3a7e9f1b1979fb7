#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include "daemon/control/topics.h"

// The daemon's reports, and how they are printed.
namespace verbsd::verbsctl {

using Json = nlohmann::ordered_json;

Json Fetch(daemon::Topic topic);

// Throws, naming the others, if `devices` has no such key.
const Json& DeviceIn(const Json& devices, const std::string& name);

// Turns {"a": {...}, "b": {...}} into rows, with "a" and "b" in a first column.
Json RowsOf(const Json& objects, const char* column);

// Rows with the same keys, in columns under their names. Nested values are left out.
void PrintTable(const Json& rows);
void PrintOutline(const Json& object, int indent = 0);
void PrintJson(const Json& json);

}  // namespace verbsd::verbsctl
