#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

namespace verbsd {

using Bytes = std::span<const uint8_t>;
using MutableBytes = std::span<uint8_t>;

template <typename T>
concept Plain = std::is_trivially_copyable_v<T>;

template <Plain T>
Bytes AsBytes(const T& value) {
  return {reinterpret_cast<const uint8_t*>(&value), sizeof value};
}

template <Plain T>
MutableBytes AsMutableBytes(T& value) {
  return {reinterpret_cast<uint8_t*>(&value), sizeof value};
}

// Copies a T off the front of `in`, which the caller has checked is long enough.
template <Plain T>
T Take(Bytes& in) {
  T value;
  std::memcpy(&value, in.data(), sizeof value);
  in = in.subspan(sizeof value);
  return value;
}

// Copies a T to the front of `out`, which the caller has made long enough.
template <Plain T>
void Put(MutableBytes& out, const T& value) {
  std::memcpy(out.data(), &value, sizeof value);
  out = out.subspan(sizeof value);
}

inline void Append(std::vector<uint8_t>& to, Bytes more) {
  to.insert(to.end(), more.begin(), more.end());
}

inline void DropFront(std::vector<uint8_t>& from, size_t count) {
  from.erase(from.begin(), from.begin() + static_cast<ptrdiff_t>(count));
}

namespace wire {

// These are types of their own so that the compiler refuses one in the place of another number.
enum class QpNumber : uint32_t {};
enum class MemoryKey : uint32_t {};  // An L_Key, an R_Key or an STag.

constexpr uint32_t ToInteger(QpNumber qp) { return static_cast<uint32_t>(qp); }
constexpr uint32_t ToInteger(MemoryKey key) { return static_cast<uint32_t>(key); }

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
using BeQpNumber = BigEndian<QpNumber, 3>;
using BeMemoryKey = BigEndian<MemoryKey>;

}  // namespace wire
}  // namespace verbsd
