#include "verbs_shim/abi/memory_map.h"

#include <sys/mman.h>

#include <gtest/gtest.h>

#include "datapath/os/posix.h"
#include "tests/fuzz/targets.h"

// The input is the text of /proc/self/maps or smaps. A process chooses the names in it.
namespace verbsd::fuzz {

void FuzzMemoryMap(Input& input) {
  const bool is_smaps = input.Flag();
  const Bytes text = input.UpTo(SIZE_MAX);
  const UniqueFd file(memfd_create("maps", MFD_CLOEXEC));
  ASSERT_EQ(write(file.get(), text.data(), text.size()), text.size());

  constexpr abi::PageRange kRange{0x2000, 0x9000};
  abi::VmaReader reader(file.get(), kRange, is_smaps);
  for (abi::Vma vma; reader.Next(vma);) {
    EXPECT_TRUE(!vma.range.empty() && vma.range.Intersection(kRange).size() == vma.range.size());
    EXPECT_EQ(vma.name.back(), '\0');
  }
  const auto allowing = [&](int protection) {
    return abi::VmaReader(file.get(), kRange, is_smaps).SizeAllowing(protection);
  };
  EXPECT_LE(allowing(PROT_READ | PROT_WRITE), allowing(PROT_READ));
  EXPECT_LE(allowing(PROT_READ), kRange.size());
}

}  // namespace verbsd::fuzz
