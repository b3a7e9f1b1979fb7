#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "protocol/bytes.h"

namespace verbsd::fuzz {

using Buffer = std::vector<uint8_t>;

// A fuzzer's input, read as a series of choices. Past its end it gives zeros, and zero is always
// the well-behaved choice, so a short input gets far.
class Input {
 public:
  explicit Input(Bytes bytes) : rest_(bytes) {}

  // False at the end. Most steps get only a few bytes, or one with many choices would seldom be
  // well behaved in all of them.
  bool NextStep() {
    allowance_ = 1;
    allowance_ = OneOf<size_t>({1, 2, 3, 5, 8, 12, 20, SIZE_MAX});
    return !rest_.empty();
  }

  Bytes UpTo(size_t size) {
    const Bytes taken = rest_.first(std::min({size, rest_.size(), allowance_}));
    allowance_ -= taken.size();
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  void Fill(MutableBytes out) {
    std::ranges::fill(out, 0);
    std::ranges::copy(UpTo(out.size()), out.begin());
  }
  template <Plain T>
  T Any() {
    T value;
    Fill(AsMutableBytes(value));
    return value;
  }

  uint8_t Byte() { return Any<uint8_t>(); }
  bool Flag() { return (Byte() & 1) != 0; }
  bool Rarely() { return Byte() >= 0xf0; }
  // `count` is from 1 to 65536.
  uint32_t Below(size_t count) {
    return static_cast<uint32_t>((count <= 256 ? Byte() : Any<uint16_t>()) % count);
  }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }
  auto& Among(auto& choices) { return choices[Below(choices.size())]; }

  // Mostly the right value, sometimes one close to it, and rarely any.
  template <std::unsigned_integral T>
  T Near(T right) {
    const uint8_t choice = Byte();
    if (choice >= 0xf8) return Any<T>();
    return choice < 0xd8 ? right : static_cast<T>(right + choice - 0xe8);
  }

  // Rarely changes a few bytes, and says whether it did.
  bool Damage(MutableBytes bytes) {
    if (bytes.empty() || !Rarely()) return false;
    for (uint32_t count = 1 + Below(4); count > 0; --count) {
      const MutableBytes from = bytes.subspan(Below(std::min<size_t>(bytes.size(), 65536)));
      Fill(from.first(std::min<size_t>(from.size(), 1 << Below(4))));
    }
    return true;
  }

 private:
  Bytes rest_;
  size_t allowance_ = SIZE_MAX;
};

}  // namespace verbsd::fuzz
