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
// scrape asks the control thread for the current values. The address may come after the daemon,
// so one that cannot be bound is tried again.
class MetricsEndpoint {
 public:
  MetricsEndpoint(EventLoop& loop, const std::string& listen, std::function<Overview()> overview);
  ~MetricsEndpoint();

 private:
  class Collector;

  void TryListen();

  const std::string listen_;
  std::shared_ptr<Collector> collector_;
  EventLoop::Watch request_watch_;
  std::unique_ptr<prometheus::Exposer> exposer_;
  EventLoop::Timeout retry_;
  bool warned_ = false;
};

}  // namespace verbsd::daemon
