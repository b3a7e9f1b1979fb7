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

// Holds what a real device's PCI function would. NCCL merges devices whose parents' names differ
// only in the last four characters. libfabric would report a PCI address, and MPICH crash on it.
fs::path ParentOf(const Device& device) {
  return fs::path("verbsd") / absl::StrCat(device.id(), "-parent");
}

// These two are relative to `devices/virtual`, and also to `class`.
fs::path NodeOf(const Device& device) { return fs::path("infiniband") / device.name(); }

fs::path UverbsOf(const Device& device) {
  return fs::path("infiniband_verbs") / absl::StrCat("uverbs", device.id());
}

void MakeLink(const fs::path& target, const fs::path& name) {
  fs::create_directories(name.parent_path());
  if (!fs::is_symlink(name)) fs::create_directory_symlink(target, name);
}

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
  fs::create_directories(virtual_ / "verbsd");
  WriteFile(root_ / "dev/infiniband/rdma_cm", "");
  WriteFile(root_ / "class/infiniband_verbs/abi_version", "6");
  WriteFile(root_ / "class/misc/rdma_cm/abi_version", "4");
}

SysfsTree::~SysfsTree() { Clear(); }

// Removes only our files, since the user chooses the runtime directory and it may have a `sys`.
void SysfsTree::Clear() {
  std::error_code ignored;
  for (const char* ours : {"class/infiniband", "class/infiniband_verbs", "class/misc/rdma_cm",
                           "dev/infiniband", "devices/virtual/infiniband",
                           "devices/virtual/infiniband_verbs", "devices/virtual/verbsd"}) {
    fs::remove_all(root_ / ours, ignored);
  }
  for (const char* if_empty : {"class/misc", "class", "dev", "devices/virtual", "devices", ""}) {
    fs::remove(root_ / if_empty, ignored);
  }
}

// A file is replaced by rename, so that no reader sees it partly written. Nobody reads a device
// that is being added, so its hundreds of files are written in place.
void SysfsTree::WriteFile(const fs::path& path, const std::string& line) {
  const auto known = written_.find(path.native());
  if (known != written_.end() && known->second == line) return;
  if (known == written_.end()) fs::create_directories(path.parent_path());
  const fs::path temporary = adding_ ? path : virtual_ / "verbsd/.draft";
  const std::string doing = "writing " + path.string(), text = line + '\n';
  const UniqueFd file(
      CheckCall(open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), doing));
  for (std::string_view rest = text; !rest.empty();) {
    rest.remove_prefix(CheckCall(write(file.get(), rest.data(), rest.size()), doing));
  }
  if (!adding_) fs::rename(temporary, path);
  written_[path.native()] = line;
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
  const fs::path parent = virtual_ / ParentOf(device);
  // Without netlink, this is what binds the stock rxe provider to the device, whatever its name.
  WriteFile(parent / "modalias", "rdma_device:Nrxe");
  WriteFile(parent / "numa_node", "-1");
  fs::create_directories(parent / "net" / device.interface().name());

  const fs::path node = virtual_ / NodeOf(device);
  const bool is_rnic = device.capabilities().node_type == IBV_NODE_RNIC;
  WriteFile(node / "node_type", is_rnic ? "4: RNIC" : "1: CA");
  WriteFile(node / "node_desc", "verbsd");
  WriteFile(node / "node_guid", HexGroups(device.guid()));
  WriteFile(node / "sys_image_guid", HexGroups(device.guid()));
  WriteFile(node / "board_id", "verbsd");
  WriteFile(node / "hca_type", "verbsd");
  WriteFile(node / "fw_ver", VERBSD_VERSION);
  WriteFile(node / "parent", device.interface().name());
  WriteFile(node / "ports/1/link_layer", "Ethernet");
  WriteFile(node / "ports/1/cap_mask", absl::StrFormat("0x%08x", Device::kPortCapabilityFlags));
  // Ethernet has no subnet manager, but libibumad reads these.
  for (const char* name : {"lid", "sm_lid"}) WriteFile(node / "ports/1" / name, "0x0");
  for (const char* name : {"lid_mask_count", "sm_sl"}) WriteFile(node / "ports/1" / name, "0");
  WriteFile(node / "ports/1/pkeys/0", "0xffff");
  for (const char* directory : {"hw_counters", "ports/1/hw_counters"}) {
    WriteFile(node / directory / "lifespan", absl::StrCat(lifespan_.count()));
  }
  WritePort(device);
  WriteCounters(device);

  const fs::path uverbs = virtual_ / UverbsOf(device);
  WriteFile(uverbs / "ibdev", device.name());
  WriteFile(uverbs / "abi_version", absl::StrCat(abi::kProviderAbiVersion));
  WriteFile(uverbs / "dev",
            absl::StrCat(abi::kUverbsMajor, ":", abi::kUverbsFirstMinor + device.id()));

  MakeLink(abi::kDeviceLinkPrefix / UverbsOf(device), root_ / "dev/infiniband" / uverbs.filename());
  for (const fs::path& entry : {NodeOf(device), UverbsOf(device)}) {
    MakeLink("../.." / ParentOf(device), virtual_ / entry / "device");
    MakeLink("../../.." / entry, parent / entry);
    MakeLink(abi::kDeviceLinkPrefix / entry, root_ / "class" / entry);
  }
}

// The links go first, so that no listing shows a device that is partly gone.
void SysfsTree::Remove(const Device& device) {
  std::error_code ignored;
  fs::remove(root_ / "class" / UverbsOf(device), ignored);
  fs::remove(root_ / "class" / NodeOf(device), ignored);
  fs::remove(root_ / "dev/infiniband" / UverbsOf(device).filename(), ignored);
  for (const fs::path& entry : {NodeOf(device), UverbsOf(device), ParentOf(device)}) {
    fs::remove_all(virtual_ / entry, ignored);
    const std::string within = virtual_ / entry / "";
    absl::erase_if(written_, [&](const auto& file) { return file.first.starts_with(within); });
  }
  out_of_date_.erase(device.id());
}

void SysfsTree::WritePort(const Device& device) {
  const fs::path port = virtual_ / NodeOf(device) / "ports/1";
  WriteFile(port / "state", device.is_up() ? "4: ACTIVE" : "1: DOWN");
  WriteFile(port / "phys_state", device.is_up() ? "5: LinkUp" : "3: Disabled");
  WriteFile(port / "rate", device.rate().text);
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
  const fs::path node = virtual_ / NodeOf(device);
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
