#include "daemon/device/xrc_domains.h"

#include <fcntl.h>

#include "protocol/failure.h"

namespace verbsd::daemon {

// The errors are those of Linux's ib_uverbs_open_xrcd.
std::shared_ptr<XrcDomain> XrcDomains::Open(const std::optional<Name>& name, int oflags,
                                            size_t worker) {
  if (const auto found = name ? named_.find(*name) : named_.end(); found != named_.end()) {
    if (oflags & O_EXCL) Refuse(EINVAL, "the file has an XRC domain already");
    return found->second.lock();
  }
  if (name && !(oflags & O_CREAT)) Refuse(EAGAIN, "the file has no XRC domain of this user's");

  const auto make_part = [&](const datapath::Pause& pause) {
    return std::make_unique<datapath::XrcDomain>(ports_.Get(pause));
  };
  const auto forget = [this, name](const XrcDomain* closed) {
    if (name) named_.erase(*name);
    delete closed;
  };
  std::shared_ptr<XrcDomain> domain(new XrcDomain{{workers_, make_part}, worker}, forget);
  if (name) named_[*name] = domain;
  return domain;
}

}  // namespace verbsd::daemon
