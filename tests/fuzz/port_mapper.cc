#include <gtest/gtest.h>

#include "protocol/wire/port_mapping.h"
#include "tests/fuzz/targets.h"

// The input is a datagram for the iWARP port mapper.
namespace verbsd::fuzz {

void FuzzPortMapper(Input& input) {
  const Bytes datagram = input.UpTo(SIZE_MAX);
  std::optional<wire::PortMapping> mapping = wire::ParsePortMapping(datagram);
  if (!mapping) return;
  EXPECT_TRUE(wire::ParsePortMapping(wire::EmitPortMapping(*mapping)) == mapping);
  mapping->type = wire::PortMapping::Type::kAccept;
  EXPECT_LE(wire::EmitPortMapping(*mapping).size(), datagram.size()) << "an answer amplifies";
}

}  // namespace verbsd::fuzz
