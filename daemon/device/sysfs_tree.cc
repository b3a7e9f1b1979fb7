#include "daemon/device/sysfs_tree.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "datapath/os/log.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::daemon {
namespace {

namespace fs = std::filesystem;

std::string HexGroups(Bytes bytes) {
  std::string text;
  for (size_t i = 0; i < bytes.size(); i += 2) {
    absl::StrAppendFormat(&text, "%s%02x%02x", i == 0 ? "" : ":", bytes[i], bytes[i + 1]);
  }
  return text;
}

// NCCL takes the last four characters for a PCI device and function, and merges devices that differ
// only there. The whole must be no PCI address, or libfabric reports it and MPICH crashes on it.
std::string BusName(const Device& device) { return absl::StrFormat("%06u-00.0", device.id()); }

// The counters that IBTA 16.1.3.5 gives every port, so far as they mean anything on Ethernet.
void VisitStandardCounters(const PortCounters& port, auto visit) {
  using enum PortCounter;
  constexpr uint64_t kBytesPerWord = 4;
  visit("port_xmit_data", port[kSentBytes] / kBytesPerWord);
  visit("port_rcv_data", port[kRcvdBytes] / kBytesPerWord);
  visit("port_xmit_packets", port[kSentPkts]);
  visit("port_rcv_packets", port[kRcvdPkts]);
  visit("port_xmit_discards", port[kDropTxFailed] + port[kDropNoNeighbour]);
  visit("port_rcv_discards", port[kDropRxRingFull] + port[kDropQueueFull]);
  visit("port_rcv_errors", port[kDropTruncated] + port[kDropBadIpHeader] + port[kDropBadIcrc] +
                               port[kDropBadVersion] + port[kDropBadOpcode] + port[kDropBadLength]);
  visit("port_rcv_constraint_errors", port[kDropBadPkey]);
  visit("link_downed", port[kLinkDowned]);
}

}  // namespace

SysfsTree::SysfsTree(fs::path root, std::chrono::milliseconds lifespan)
    : root_(std::move(root)), lifespan_(lifespan) {
  Clear();
  fs::create_directories(root_ / "class/infiniband");
  fs::create_directories(root_ / "devices/verbsd");
  WriteFile(root_ / "class/infiniband_verbs/abi_version", "6");
  WriteFile(root_ / "class/misc/rdma_cm/abi_version", "4");
}

SysfsTree::~SysfsTree() { Clear(); }

// Removes only our files, since the user chooses the runtime directory and it may have a `sys`.
void SysfsTree::Clear() {
  std::error_code ignored;
  for (const char* ours :
       {"class/infiniband", "class/infiniband_verbs", "class/misc/rdma_cm", "devices/verbsd"}) {
    fs::remove_all(root_ / ours, ignored);
  }
  for (const char* if_empty : {"class/misc", "class", "devices", ""}) {
    fs::remove(root_ / if_empty, ignored);
  }
}

// A file is replaced by rename, so that no reader sees it partly written. Nobody reads a device
// that is being added, so its hundreds of files are written in place.
void SysfsTree::WriteFile(const fs::path& path, const std::string& line) {
  const auto known = written_.find(path.native());
  if (known != written_.end() && known->second == line) return;
  if (known == written_.end()) fs::create_directories(path.parent_path());
  const fs::path temporary = adding_ ? path : root_ / "devices/verbsd/.draft";
  const std::string doing = "writing " + path.string(), text = line + '\n';
  const UniqueFd file(
      CheckCall(open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), doing));
  for (std::string_view rest = text; !rest.empty();) {
    rest.remove_prefix(CheckCall(write(file.get(), rest.data(), rest.size()), doing));
  }
  if (!adding_) fs::rename(temporary, path);
  written_[path.native()] = line;
}

fs::path SysfsTree::DirectoryOf(const Device& device) const {
  return root_ / "devices/verbsd" / BusName(device) / "infiniband" / device.name();
}

void SysfsTree::Add(Device& device) {
  if (starting_) return WriteAll(device);
  Write(device, Files::kAll);
}

void SysfsTree::Update(Device& device) { Write(device, Files::kPort); }

void SysfsTree::Refresh(Device& device) {
  starting_ = false;
  Write(device, Files::kCounters);
}

// Only the first failure of a series is logged, since the next attempt is never far off.
void SysfsTree::Write(Device& device, Files files) {
  const auto behind = out_of_date_.extract(device.id());
  if (behind) files = std::max(files, behind.mapped());
  try {
    if (files == Files::kAll) WriteAll(device);
    if (files == Files::kPort) WritePort(device);
    WriteCounters(device);
    if (behind) Log(Severity::kInfo, device.name(), ": its sysfs files are up to date again");
  } catch (const std::system_error& failure) {
    out_of_date_[device.id()] = files;
    device.Count(DeviceCounter::kSysfsErrors);
    if (behind) return;
    Log(Severity::kError, device.name(),
        ": its sysfs files are out of date until this is mended: ", failure.what());
  }
}

void SysfsTree::WriteAll(Device& device) {
  adding_ = true;
  const absl::Cleanup added = [this] { adding_ = false; };
  const fs::path bus = root_ / "devices/verbsd" / BusName(device);
  // This is what binds the stock rxe provider to the device, whatever its name.
  WriteFile(bus / "modalias", "rdma_device:Nrxe");
  WriteFile(bus / "numa_node", "-1");
  fs::create_directories(bus / "net" / device.interface().name());

  const fs::path node = fs::path("infiniband") / device.name();
  WriteFile(bus / node / "node_type", device.capabilities().node_type);
  WriteFile(bus / node / "node_desc", "verbsd");
  WriteFile(bus / node / "node_guid", HexGroups(device.guid()));
  WriteFile(bus / node / "sys_image_guid", HexGroups(device.guid()));
  WriteFile(bus / node / "board_id", "verbsd");
  WriteFile(bus / node / "hca_type", "verbsd");
  WriteFile(bus / node / "fw_ver", VERBSD_VERSION);
  WriteFile(bus / node / "ports/1/link_layer", "Ethernet");
  WriteFile(bus / node / "ports/1/rate", "10 Gb/sec (1X QDR)");
  WriteFile(bus / node / "ports/1/pkeys/0", "0xffff");
  for (const char* directory : {"hw_counters", "ports/1/hw_counters"}) {
    WriteFile(bus / node / directory / "lifespan", absl::StrCat(lifespan_.count()));
  }
  WritePort(device);
  WriteCounters(device);

  const fs::path uverbs = fs::path("infiniband_verbs") / absl::StrCat("uverbs", device.id());
  WriteFile(bus / uverbs / "ibdev", device.name());
  WriteFile(bus / uverbs / "abi_version", "2");
  WriteFile(bus / uverbs / "dev",
            absl::StrCat(abi::kUverbsMajor, ":", abi::kUverbsFirstMinor + device.id()));

  const auto link = [](const fs::path& target, const fs::path& name) {
    if (!fs::is_symlink(name)) fs::create_directory_symlink(target, name);
  };
  for (const fs::path& entry : {node, uverbs}) {
    link("../..", bus / entry / "device");
    link(fs::path(abi::kDeviceLinkPrefix) / BusName(device) / entry, root_ / "class" / entry);
  }
}

// The class links go first, so that no listing shows a device that is partly gone.
void SysfsTree::Remove(const Device& device) {
  const fs::path bus = root_ / "devices/verbsd" / BusName(device);
  std::error_code ignored;
  fs::remove(root_ / "class/infiniband_verbs" / absl::StrCat("uverbs", device.id()), ignored);
  fs::remove(root_ / "class/infiniband" / device.name(), ignored);
  fs::remove_all(bus, ignored);
  out_of_date_.erase(device.id());
  absl::erase_if(written_, [&](const auto& file) { return file.first.starts_with(bus.native()); });
}

void SysfsTree::WritePort(const Device& device) {
  const fs::path port = DirectoryOf(device) / "ports/1";
  WriteFile(port / "state", device.is_up() ? "4: ACTIVE" : "1: DOWN");
  WriteFile(port / "phys_state", device.is_up() ? "5: LinkUp" : "3: Disabled");
  for (size_t i = 0; i < device.gids().size(); ++i) {
    const std::string index = std::to_string(i);
    const fs::path ndev = port / "gid_attrs/ndevs" / index;
    const bool used = !device.gids()[i].is_unspecified();
    // libibverbs reads a free entry's type too. The netdev file exists whenever the GID is set.
    WriteFile(port / "gid_attrs/types" / index, device.capabilities().gid_type);
    if (used) WriteFile(ndev, device.interface().name());
    WriteFile(port / "gids" / index, HexGroups(device.gids()[i].bytes));
    if (!used && written_.erase(ndev.native()) != 0) fs::remove(ndev);
  }
}

void SysfsTree::WriteCounters(Device& device) {
  const fs::path node = DirectoryOf(device);
  const auto write = [&](const char* directory, std::string_view name, uint64_t value) {
    WriteFile(node / directory / name, absl::StrCat(value));
  };
  const datapath::Counters totals = device.ReadCounters();
  totals.device.ForEach(
      [&](const CounterInfo& info, uint64_t value) { write("hw_counters", info.name, value); });
  totals.port.ForEach([&](const CounterInfo& info, uint64_t value) {
    if (device.Reports(info)) write("ports/1/hw_counters", info.name, value);
  });
  VisitStandardCounters(totals.port, [&](const char* name, uint64_t value) {
    write("ports/1/counters", name, value);
  });
}

}  // namespace verbsd::daemon
