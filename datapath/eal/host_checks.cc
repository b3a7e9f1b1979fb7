#include "datapath/eal/host_checks.h"

#include <rte_pci.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <stdexcept>

#include <absl/strings/str_cat.h>

#include "datapath/os/log.h"

namespace verbsd::datapath {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kHugePage = 2 << 20;

// With a bifurcated driver, the NIC stays bound to the kernel, and DPDK works through that.
constexpr std::array<std::string_view, 3> kBifurcated{"mlx4_core", "mlx5_core", "mana"};
constexpr std::array<std::string_view, 2> kUio{"uio_pci_generic", "igb_uio"};
constexpr std::string_view kMellanox = "0x15b3";

template <typename T>
T ReadValue(const fs::path& path) {
  T value{};
  std::ifstream(path) >> value;
  return value;
}

// Throws unless DPDK can use the NIC. Returns whether it needs huge pages, for physical addresses.
bool CheckNic(const std::string& name, const fs::path& sysfs) {
  rte_pci_addr parsed{};
  std::array<char, PCI_PRI_STR_SIZE> full{};
  rte_pci_addr_parse(name.c_str(), &parsed);
  rte_pci_device_name(&parsed, full.data(), full.size());
  const fs::path device = sysfs / "bus/pci/devices" / full.data();
  if (!fs::exists(device)) {
    throw std::runtime_error("there is no PCI device " + name + ": `lspci -D` lists them");
  }

  std::error_code unbound;
  const std::string driver = fs::read_symlink(device / "driver", unbound).filename();
  if (std::ranges::count(kBifurcated, driver) != 0) return false;
  const std::string problem =
      absl::StrCat("the NIC ", name, " is bound to ", unbound ? "no driver" : driver);
  if (ReadValue<std::string>(device / "vendor") == kMellanox) {
    throw std::runtime_error(absl::StrCat(problem,
                                          ": DPDK reaches a ConnectX through the kernel's driver, "
                                          "so run `dpdk-devbind.py --bind=mlx5_core ",
                                          name, "` (mlx4_core for a ConnectX-3)"));
  }
  if (driver == "vfio-pci") {
    return ReadValue<std::string>(device / "iommu_group/name") == "vfio-noiommu";
  }
  if (std::ranges::count(kUio, driver) != 0) return true;
  const bool has_iommu = fs::exists(device / "iommu_group");
  throw std::runtime_error(absl::StrCat(
      problem, ": give it to DPDK with `modprobe vfio-pci; ",
      has_iommu ? "" : "echo 1 >/sys/module/vfio/parameters/enable_unsafe_noiommu_mode; ",
      "dpdk-devbind.py --bind=vfio-pci ", name, has_iommu ? "`" : "` (it has no IOMMU)",
      ", or share it with the kernel through another link"));
}

uint64_t FreeHugeBytes(const fs::path& sysfs) {
  uint64_t bytes = 0;
  std::error_code none;
  for (const auto& size : fs::directory_iterator(sysfs / "kernel/mm/hugepages", none)) {
    const std::string name = size.path().filename();  // As in hugepages-2048kB.
    bytes += std::stoull(name.substr(name.find('-') + 1)) * 1024 *
             ReadValue<uint64_t>(size.path() / "free_hugepages");
  }
  return bytes;
}

}  // namespace

bool IsPciAddress(const std::string& name) {
  rte_pci_addr parsed{};
  return rte_pci_addr_parse(name.c_str(), &parsed) == 0;
}

PageSize CheckHost(const std::vector<std::string>& ports, uint64_t bytes, const fs::path& sysfs) {
  if (ports.empty()) return PageSize::kOrdinary;
  std::string physical;
  for (const std::string& port : ports) {
    const std::string name = NameOfPort(port);
    if (IsPciAddress(name) && CheckNic(name, sysfs)) physical = name;
  }
  const uint64_t free = FreeHugeBytes(sysfs);
  if (free >= bytes) return PageSize::kHuge;

  const std::string shortage =
      absl::StrCat("too few huge pages: ", free >> 20, " MiB are free and ", bytes >> 20,
                   " are needed. Add ", (bytes - free + kHugePage - 1) / kHugePage,
                   " pages to /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages");
  if (!physical.empty()) {
    throw std::runtime_error(
        absl::StrCat(shortage, ", or bind ", physical, " to vfio-pci behind an IOMMU"));
  }
  if (free != 0) Log(Severity::kWarning, shortage, ". Going on with ordinary pages");
  return PageSize::kOrdinary;
}

}  // namespace verbsd::datapath
