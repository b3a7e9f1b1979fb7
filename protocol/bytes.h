#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

namespace verbsd {

using Bytes = std::span<const uint8_t>;
using MutableBytes = std::span<uint8_t>;

// Consecutive bytes that lie in separate pieces of one size, as the payloads of several packets do.
struct Pieces {
  Bytes first;
  std::span<const Bytes> rest;

  size_t size() const { return first.size() * (1 + rest.size()); }
  // Returns the bytes from an offset to the end of its piece.
  Bytes From(size_t offset) const {
    const size_t piece = offset / first.size();
    return (piece == 0 ? first : rest[piece - 1]).subspan(offset % first.size());
  }
};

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

// Once this is inlined at -O3, GCC 12 reports overflows that cannot happen.
[[gnu::noinline]] inline void Append(std::vector<uint8_t>& to, Bytes more) {
  to.insert(to.end(), more.begin(), more.end());
}

inline void DropFront(std::vector<uint8_t>& from, size_t count) {
  from.erase(from.begin(), from.begin() + static_cast<ptrdiff_t>(count));
}

}  // namespace verbsd
