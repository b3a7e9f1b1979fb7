#include <fstream>

#include <gmock/gmock.h>

#include "datapath/eal/host_checks.h"

namespace verbsd::datapath {
namespace {

namespace fs = std::filesystem;
using testing::AllOf, testing::HasSubstr, testing::ThrowsMessage;

class HostChecks : public testing::Test {
 protected:
  static constexpr uint64_t kNeeded = 64 << 20;

  void SetUp() override {
    std::string name = fs::temp_directory_path() / "verbsd-sysfs-XXXXXX";
    sysfs_ = mkdtemp(name.data());
    fs::create_directories(nic());
  }
  void TearDown() override { fs::remove_all(sysfs_); }

  fs::path nic() const { return sysfs_ / "bus/pci/devices/0000:3b:00.1"; }
  void Bind(const std::string& driver) const {
    fs::remove(nic() / "driver");
    fs::create_symlink("../../drivers/" + driver, nic() / "driver");
  }
  static void Write(const fs::path& file, const std::string& text) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << text << '\n';
  }
  void SetFreePages(int count) const {
    Write(sysfs_ / "kernel/mm/hugepages/hugepages-2048kB/free_hugepages", std::to_string(count));
  }
  PageSize Check(const std::string& port = "3b:00.1,argument=1") const {
    return CheckHost({port}, kNeeded, sysfs_);
  }
  void ExpectRefusal(const std::string& cause, const std::string& remedy) const {
    EXPECT_THAT([&] { Check(); },
                ThrowsMessage<std::runtime_error>(AllOf(HasSubstr(cause), HasSubstr(remedy))));
  }

  fs::path sysfs_;
};

TEST_F(HostChecks, ANicMustBeBoundUnlessItsDriverSharesIt) {
  ExpectRefusal("bound to no driver", "dpdk-devbind.py --bind=vfio-pci 3b:00.1");
  Bind("ixgbe");
  ExpectRefusal("bound to ixgbe", "dpdk-devbind.py");
  Bind("mlx5_core");
  EXPECT_EQ(Check(), PageSize::kOrdinary);
}

TEST_F(HostChecks, TheRemedySuitsTheNicAndTheHost) {
  Bind("ena");
  ExpectRefusal("it has no IOMMU", "enable_unsafe_noiommu_mode");
  Write(nic() / "iommu_group/name", "");
  ExpectRefusal("bound to ena", "`modprobe vfio-pci; dpdk-devbind.py");
  Write(nic() / "vendor", "0x15b3");
  Bind("vfio-pci");
  ExpectRefusal("bound to vfio-pci", "--bind=mlx5_core 3b:00.1");
}

TEST_F(HostChecks, HugePagesAreUsedIfThereAreEnoughAndAnyPortIsOwned) {
  Bind("vfio-pci");
  SetFreePages(31);
  EXPECT_EQ(Check(), PageSize::kOrdinary);
  SetFreePages(32);
  EXPECT_EQ(Check(), PageSize::kHuge);
  EXPECT_EQ(Check("net_memif0"), PageSize::kHuge);
  EXPECT_EQ(CheckHost({}, kNeeded, sysfs_), PageSize::kOrdinary);
}

TEST_F(HostChecks, WithoutAnIommuHugePagesAreRequired) {
  SetFreePages(2);
  Bind("uio_pci_generic");
  ExpectRefusal("4 MiB are free and 64 are needed", "Add 30 pages");
  Bind("vfio-pci");
  Write(nic() / "iommu_group/name", "vfio-noiommu");
  ExpectRefusal("too few huge pages", "hugepages-2048kB/nr_hugepages");
}

}  // namespace
}  // namespace verbsd::datapath
