#pragma once

#include <functional>
#include <memory>
#include <string>

#include "daemon/observe/overview.h"
#include "datapath/os/event_loop.h"

namespace prometheus {
class Exposer;
}

namespace verbsd::daemon {

// Serves /metrics. HTTP has threads of its own, so a slow scraper holds nobody up; each scrape asks
// the control thread for the figures of that moment.
class MetricsEndpoint {
 public:
  MetricsEndpoint(EventLoop& loop, const std::string& listen, std::function<Overview()> look);
  MetricsEndpoint(const MetricsEndpoint&) = delete;
  MetricsEndpoint& operator=(const MetricsEndpoint&) = delete;
  ~MetricsEndpoint();

 private:
  class Mailbox;

  std::shared_ptr<Mailbox> mailbox_;
  EventLoop::Watch asked_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace verbsd::daemon
