#pragma once

#include <string>

namespace verbsd::datapath {

// Ends an error about a missing privilege. The files are in deploy/systemd.
inline std::string NameDropIn(const std::string& link) {
  return ". Under systemd, copy " VERBSD_DROP_IN_DIR "/link-" + link +
         ".conf to /etc/systemd/system/verbsd.service.d and run `systemctl daemon-reload`";
}

}  // namespace verbsd::datapath
