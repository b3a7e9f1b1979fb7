#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace verbsd::wire {

// An unaligned integer of N bytes in network order. A struct of these is its own wire format.
template <typename T, size_t N = sizeof(T)>
class BigEndian {
 public:
  constexpr BigEndian() = default;

  constexpr BigEndian(T value) {
#pragma GCC unroll 8
    for (size_t i = 0; i < N; ++i) bytes_[i] = static_cast<uint8_t>(Integer(value) >> Shift(i));
  }

  constexpr operator T() const {
    Integer value = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < N; ++i) value |= static_cast<Integer>(Integer{bytes_[i]} << Shift(i));
    return T{value};
  }

 private:
  using Integer = std::conditional_t<std::is_enum_v<T>, uint32_t, T>;
  static constexpr size_t Shift(size_t byte) { return 8 * (N - 1 - byte); }

  std::array<uint8_t, N> bytes_{};
};

using Be16 = BigEndian<uint16_t>;
using Be24 = BigEndian<uint32_t, 3>;
using Be32 = BigEndian<uint32_t>;
using Be64 = BigEndian<uint64_t>;

}  // namespace verbsd::wire
