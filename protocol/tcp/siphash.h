#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "protocol/bytes.h"

namespace verbsd::tcp {

using SipKey = std::array<uint64_t, 2>;

// SipHash-2-4, by Aumasson and Bernstein: a keyed pseudorandom function.
inline uint64_t SipHash(const SipKey& key, Bytes message) {
  uint64_t v0 = key[0] ^ 0x736f6d6570736575;
  uint64_t v1 = key[1] ^ 0x646f72616e646f6d;
  uint64_t v2 = key[0] ^ 0x6c7967656e657261;
  uint64_t v3 = key[1] ^ 0x7465646279746573;
  const auto mix = [&](int rounds) {
    for (; rounds > 0; --rounds) {
      v1 = std::rotl(v1, 13) ^ (v0 += v1);
      v3 = std::rotl(v3, 16) ^ (v2 += v3);
      v0 = std::rotl(v0, 32);
      v1 = std::rotl(v1, 17) ^ (v2 += v1);
      v3 = std::rotl(v3, 21) ^ (v0 += v3);
      v2 = std::rotl(v2, 32);
    }
  };
  const auto absorb = [&](uint64_t word) {
    v3 ^= word;
    mix(2);
    v0 ^= word;
  };

  uint64_t word = 0;
  for (size_t i = 0; i < message.size(); ++i) {
    word |= uint64_t{message[i]} << 8 * (i % 8);
    if (i % 8 == 7) absorb(std::exchange(word, 0));
  }
  absorb(word | uint64_t{message.size()} << 56);
  v2 ^= 0xff;
  mix(4);
  return v0 ^ v1 ^ v2 ^ v3;
}

}  // namespace verbsd::tcp
