#include "daemon/cm/listener_directory.h"

#include "daemon/cm/iwarp_listener.h"
#include "daemon/cm/service.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

bool IsIwarpOnTcp(const Device& device) {
  return device.transport() == config::Transport::kIwarp && device.reaches_other_hosts();
}

}  // namespace

// An iwpmd that has the port rejects requests for our listeners, which does no harm: Linux then
// connects at once to the port that it asked for (iwcm.c, iw_cm_map).
std::shared_ptr<ListenerDirectory> ListenerDirectory::Share(CmService& service) {
  static std::weak_ptr<ListenerDirectory> running;
  std::shared_ptr<ListenerDirectory> directory = running.lock();
  try {
    if (directory == nullptr) running = directory = std::make_shared<ListenerDirectory>(service);
  } catch (const std::system_error& failure) {
    Log(failure.code().value() == EADDRINUSE ? Severity::kDebug : Severity::kWarning,
        "not answering as the iWARP port mapper: ", failure.what());
  }
  return directory;
}

ListenerDirectory::ListenerDirectory(CmService& service)
    : service_(service), mapper_(service.loop(), *this) {}

bool ListenerDirectory::OnRequest(const SocketAddress& wanted) {
  const auto local =
      wanted.ip.is_loopback() ? std::nullopt : service_.FindLocal(IsIwarpOnTcp, wanted);
  if (Device* device = local ? local->device : FirstIwarpDevice()) {
    device->Count(PortCounter::kPortMapperRequests);
  }
  const Binding binding{.space = RDMA_PS_TCP, .address = wanted};
  const CmId* id = local ? service_.ports().FindListener(binding.service_id(), wanted.ip) : nullptr;
  return id != nullptr && id->ListensOn(*local->device) && id->iwarp_listener() != nullptr &&
         id->iwarp_listener()->has_tcp_port();
}

void ListenerDirectory::OnMalformed() {
  if (Device* device = FirstIwarpDevice()) device->Count(PortCounter::kDropBadPortMapping);
}

Device* ListenerDirectory::FirstIwarpDevice() const {
  for (const auto& device : service_.devices()) {
    if (IsIwarpOnTcp(*device)) return device.get();
  }
  return nullptr;
}

}  // namespace verbsd::daemon
