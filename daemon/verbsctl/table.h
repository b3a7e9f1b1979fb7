#pragma once

#include "daemon/verbsctl/connection.h"

// These print the daemon's reports for people to read.
namespace verbsd::verbsctl {

// The rows must have the same keys, which become the headings. Nested values are omitted.
void PrintTable(const Json& rows);
// Prints a table after an empty line, unless it has no rows.
void PrintSection(const Json& rows);
void PrintOutline(const Json& object, int indent = 0);

}  // namespace verbsd::verbsctl
