#pragma once

#include <algorithm>
#include <iostream>
#include <string>

#include <absl/strings/str_format.h>

#include "daemon/verbsctl/connection.h"

namespace verbsd::verbsctl {

// What `verbsctl doctor` has found. A `cause` is one of the names in docs/troubleshooting.md.
class Findings {
 public:
  using Text = const std::string&;

  void Ok(Text check, Text finding) { Add("ok", check, finding, "", ""); }
  void Warn(Text check, Text finding, Text remedy, Text cause = "") {
    Add("warning", check, finding, remedy, cause);
  }
  void Fail(Text check, Text finding, Text remedy, Text cause = "") {
    Add("failed", check, finding, remedy, cause);
  }
  // Splits one of verbsctl's error messages, which end with a colon and their remedy.
  void Fail(Text check, Text message) {
    const size_t colon = std::min(message.rfind(": "), message.size());
    Fail(check, message.substr(0, colon), message.substr(std::min(colon + 2, message.size())));
  }

  // Returns the exit status.
  int Print(bool as_json) const {
    std::string text;
    for (const Json& row : list_) {
      const auto field = [&](const char* name) { return row[name].get<std::string>(); };
      text += absl::StrFormat("%-8s %s: %s", field("result"), field("check"), field("finding"));
      text += field("cause").empty() ? "\n" : " [" + field("cause") + "]\n";
      if (!field("remedy").empty()) text += "         -> " + field("remedy") + '\n';
    }
    std::cout << (as_json ? list_.dump(2) + '\n' : text);
    return std::ranges::any_of(list_, [](const Json& row) { return row["result"] == "failed"; });
  }

 private:
  void Add(Text result, Text check, Text finding, Text remedy, Text cause) {
    list_.push_back({{"check", check},
                     {"result", result},
                     {"finding", finding},
                     {"remedy", remedy},
                     {"cause", cause}});
  }

  Json list_ = Json::array();
};

}  // namespace verbsd::verbsctl
