#pragma once

#include <functional>
#include <memory>
#include <string>

#include "daemon/observe/report.h"
#include "datapath/os/event_loop.h"

namespace prometheus {
class Exposer;
}

namespace verbsd::daemon {

// Serves /metrics. The HTTP server has its own threads, so a slow scraper delays nothing else. Each
// scrape asks the control thread for the current values.
class MetricsEndpoint {
 public:
  MetricsEndpoint(EventLoop& loop, const std::string& listen, std::function<Overview()> overview);
  ~MetricsEndpoint();

 private:
  class Collector;

  std::shared_ptr<Collector> collector_;
  EventLoop::Watch request_watch_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace verbsd::daemon
