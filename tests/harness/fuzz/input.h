#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "protocol/bytes.h"

namespace verbsd::fuzz {

using Buffer = std::vector<uint8_t>;

// A fuzzer's input, read as a series of choices. Reads past its end return zeros, and zero is
// always the valid choice, so even a short input reaches deep states.
class Input {
 public:
  explicit Input(Bytes bytes) : rest_(bytes) {}

  // Starts a step, or returns false at the end of the input. Most steps may read only a few bytes,
  // since a step that made many random choices would seldom get all of them valid.
  bool NextStep() {
    step_budget_ = 1;
    step_budget_ = OneOf<size_t>({1, 2, 3, 5, 8, 12, 20, SIZE_MAX});
    return !rest_.empty();
  }

  Bytes UpTo(size_t size) {
    const Bytes taken = rest_.first(std::min({size, rest_.size(), step_budget_}));
    step_budget_ -= taken.size();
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

  // Usually returns `right`, sometimes a value close to it, and rarely an arbitrary value.
  template <std::unsigned_integral T>
  T Near(T right) {
    const uint8_t choice = Byte();
    if (choice >= 0xf8) return Any<T>();
    return choice < 0xd8 ? right : static_cast<T>(right + choice - 0xe8);
  }

  // Rarely overwrites a few bytes. Returns whether it did.
  bool MaybeMutate(MutableBytes bytes) {
    if (bytes.empty() || !Rarely()) return false;
    for (uint32_t count = 1 + Below(4); count > 0; --count) {
      const MutableBytes from = bytes.subspan(Below(std::min<size_t>(bytes.size(), 65536)));
      Fill(from.first(std::min<size_t>(from.size(), 1 << Below(4))));
    }
    return true;
  }

 private:
  Bytes rest_;
  size_t step_budget_ = SIZE_MAX;
};

}  // namespace verbsd::fuzz
