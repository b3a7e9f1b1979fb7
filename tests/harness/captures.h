#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "protocol/bytes.h"
#include "protocol/wire/ethernet.h"

namespace verbsd {

// The IP datagrams in the files of tests/captures whose names start with `prefix`.
inline std::vector<std::vector<uint8_t>> CapturedDatagrams(const std::string& prefix) {
  constexpr size_t kFileHeaderSize = 24;
  struct RecordHeader {
    uint32_t seconds, fraction, size, original_size;
  };
  std::vector<std::vector<uint8_t>> datagrams;
  for (const auto& entry : std::filesystem::directory_iterator(VERBSD_CAPTURES)) {
    if (!entry.path().filename().string().starts_with(prefix)) continue;
    std::ifstream file(entry.path(), std::ios::binary);
    const std::vector<uint8_t> contents{std::istreambuf_iterator<char>(file), {}};
    for (Bytes rest = Bytes(contents).subspan(kFileHeaderSize); !rest.empty();) {
      const uint32_t size = Take<RecordHeader>(rest).size;
      datagrams.emplace_back(rest.begin() + sizeof(wire::EthernetHeader), rest.begin() + size);
      rest = rest.subspan(size);
    }
  }
  return datagrams;
}

}  // namespace verbsd
