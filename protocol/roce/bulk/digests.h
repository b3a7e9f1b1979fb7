#pragma once

#include <isa-l/crc.h>

#include <cstdint>

#include <absl/container/inlined_vector.h>

#include "protocol/bytes.h"

namespace verbsd::roce::bulk {

// The CRCs of the payloads of a READ's first responses. They show whether a response that is
// rebuilt from memory is still the one that was sent.
class Digests {
 public:
  size_t size() const { return crcs_.size(); }
  void Clear() { crcs_.clear(); }
  void Append(Bytes payload) { crcs_.push_back(Crc(payload)); }
  bool Match(size_t index, Bytes payload) const { return crcs_[index] == Crc(payload); }

 private:
  static uint32_t Crc(Bytes bytes) { return crc32_gzip_refl(0, bytes.data(), bytes.size()); }

  absl::InlinedVector<uint32_t, 4> crcs_;
};

}  // namespace verbsd::roce::bulk
