#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>

#include "datapath/roce/xrc.h"
#include "datapath/worker/pause.h"

namespace verbsd::daemon {

struct XrcDomain {
  datapath::PerWorker<datapath::XrcDomain> parts;
  size_t first_worker;  // That of the context which created it.
};

// A RoCE device's XRC domains. A domain lasts while any context has it open.
class XrcDomains {
 public:
  // The file by which processes share a domain. The daemon takes the client's word for the inode,
  // since to examine a client's file could block it. So each user has domains of their own.
  struct Name {
    uid_t uid;
    uint64_t filesystem;
    uint64_t inode;

    auto operator<=>(const Name&) const = default;
  };

  XrcDomains(datapath::Workers& workers, const datapath::PerWorker<datapath::RocePort>& ports)
      : workers_(workers), ports_(ports) {}

  // Serves ibv_open_xrcd for a context of that worker. With no name, the domain is a new one.
  std::shared_ptr<XrcDomain> Open(const std::optional<Name>& name, int oflags, size_t worker);

 private:
  datapath::Workers& workers_;
  const datapath::PerWorker<datapath::RocePort>& ports_;
  std::map<Name, std::weak_ptr<XrcDomain>> named_;
};

}  // namespace verbsd::daemon
