#include <rdma/ib_user_ioctl_verbs.h>
#include <sys/sysmacros.h>

#include "config/values.h"
#include "daemon/nldev/session.h"
#include "datapath/os/log.h"

// The commands behind `rdma dev`, `link`, `system` and `statistic`.
namespace verbsd::daemon::nldev {
namespace {

void RequireOperator(const Client& client) {
  if (!client.is_operator())
    Refuse(EPERM, "only root or the daemon's user may add or delete links");
}

config::Transport TransportOfDriver(const std::string& driver) {
  if (driver != "rxe" && driver != "siw") Refuse(EINVAL, "the type must be rxe or siw");
  return driver == "rxe" ? config::Transport::kRoce : config::Transport::kIwarp;
}

// The TERMINATE counters are too many for one message, so those that are zero are left out.
void PutCounters(Message& answer, Device& device) {
  device.ReadCounters().port.ForEach([&](const CounterInfo& info, uint64_t value) {
    const std::string name(info.name);
    if (!device.Reports(info) || (value == 0 && name.starts_with("terminate_"))) return;
    constexpr size_t kLongestEntry = 128;
    if (answer.bytes().size() + kLongestEntry > Message::kMaxSize) return;
    answer.Nest(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY, [&] {
      answer.Put(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, name);
      answer.Put(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, value);
    });
  });
}

}  // namespace

void NetlinkSession::GetDevice(const Request& request) {
  ForEachDevice(request, [&](const Device& device) {
    Message answer = AnswerAbout(request, device);
    answer.Put(RDMA_NLDEV_ATTR_PORT_INDEX, uint32_t{verbs::kPortNumber});
    answer.Put(RDMA_NLDEV_ATTR_CAP_FLAGS, device.capability_flags());
    answer.Put(RDMA_NLDEV_ATTR_FW_VERSION, std::string(VERBSD_VERSION));
    const uint64_t guid = std::bit_cast<wire::Be64>(device.guid());
    answer.Put(RDMA_NLDEV_ATTR_NODE_GUID, guid);
    answer.Put(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, guid);
    answer.Put(RDMA_NLDEV_ATTR_DEV_NODE_TYPE,
               static_cast<uint8_t>(device.capabilities().node_type));
    answer.Put(RDMA_NLDEV_ATTR_DEV_PROTOCOL, std::string(device.capabilities().protocol));
    Queue(answer);
  });
}

void NetlinkSession::GetPort(const Request& request) {
  ForEachDevice(request, [&](const Device& device) {
    Message answer = AnswerAbout(request, device);
    answer.Put(RDMA_NLDEV_ATTR_PORT_INDEX, uint32_t{verbs::kPortNumber});
    answer.Put(RDMA_NLDEV_ATTR_PORT_STATE, device.port_state());
    answer.Put(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, device.physical_state());
    if (const int index = device.interface().index(); index != 0) {
      answer.Put(RDMA_NLDEV_ATTR_NDEV_INDEX, index);
      answer.Put(RDMA_NLDEV_ATTR_NDEV_NAME, device.interface().name());
    }
    Queue(answer);
  });
}

// librdmacm asks for "rdma_cm", and manages without. If it knew the device's numbers, it would wait
// 5 s for a node in /dev/char whenever opening a channel failed, and then lose the errno.
void NetlinkSession::GetCharacterDevice(const Request& request) {
  if (request.Text(RDMA_NLDEV_ATTR_CHARDEV_TYPE) != "uverbs") {
    Refuse(ENOENT, "there is no such character device");
  }
  const Device& device = DeviceOf(request);
  Message answer = AnswerTo(request);
  answer.Put(RDMA_NLDEV_ATTR_CHARDEV,
             uint64_t{makedev(abi::kUverbsMajor, abi::kUverbsFirstMinor + device.id())});
  answer.Put(RDMA_NLDEV_ATTR_CHARDEV_ABI, uint64_t{abi::kProviderAbiVersion});
  answer.Put(RDMA_NLDEV_ATTR_CHARDEV_NAME, absl::StrCat("uverbs", device.id()));
  // This binds the stock rxe provider to the device, whatever its transport.
  answer.Put(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, uint32_t{RDMA_DRIVER_RXE});
  Queue(answer);
}

// Every network namespace sees the devices, and a fork needs no ibv_fork_init.
void NetlinkSession::GetSystem(const Request& request) {
  Message answer = AnswerTo(request);
  answer.Put(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, uint8_t{1});
  answer.Put(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, uint8_t{1});
  Queue(answer);
}

void NetlinkSession::GetStatistics(const Request& request) {
  // As on rxe, no QP or MR has counters of its own.
  const bool of_resources = request.Has(RDMA_NLDEV_ATTR_STAT_RES);
  if (of_resources && request.is_dump()) return;
  Device& device = DeviceOf(request);
  Message answer = AnswerAbout(request, device);
  answer.Put(RDMA_NLDEV_ATTR_PORT_INDEX, uint32_t{verbs::kPortNumber});
  if (of_resources) {
    answer.Put(RDMA_NLDEV_ATTR_STAT_MODE, uint32_t{RDMA_COUNTER_MODE_NONE});
  } else {
    answer.Nest(RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, [&] { PutCounters(answer, device); });
  }
  Queue(answer);
}

void NetlinkSession::NewLink(const Request& request) {
  RequireOperator(client_);
  try {
    devices_.AddLink(config::ParseDeviceName(request.Text(RDMA_NLDEV_ATTR_DEV_NAME)),
                     TransportOfDriver(request.Text(RDMA_NLDEV_ATTR_LINK_TYPE)),
                     config::ParseInterfaceName(request.Text(RDMA_NLDEV_ATTR_NDEV_NAME)));
  } catch (const std::system_error&) {
    throw;
  } catch (const std::runtime_error& failure) {
    Refuse(EINVAL, failure.what());
  }
}

void NetlinkSession::DeleteLink(const Request& request) {
  RequireOperator(client_);
  Device& device = DeviceOf(request);
  Log(Severity::kInfo, "removing ", device.name(), ", as pid ", client_.pid, " has asked");
  devices_.DeleteLink(device);
}

}  // namespace verbsd::daemon::nldev
