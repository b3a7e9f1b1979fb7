#include "protocol/wire/fpdu.h"

#include <isa-l/crc.h>

#include <algorithm>
#include <cstring>

#include <boost/endian/conversion.hpp>

#include "protocol/wire/big_endian.h"

namespace verbsd::wire {
namespace {

constexpr size_t kCrcSize = 4;
constexpr size_t kMarkerInterval = 512;

struct Marker {
  Be16 reserved;
  Be16 pointer;
};

// The positions of one FPDU's markers (RFC 5044 4.3). A marker just before the length field belongs
// to this FPDU, and so does one just before the CRC (4.4).
class Layout {
 public:
  Layout(Framing framing, uint64_t position, size_t ulpdu_size)
      : first_(-position % kMarkerInterval), plain_size_((kFpduHeaderSize + ulpdu_size + 3) & ~3) {
    if (framing.markers && first_ <= plain_size_) markers_ = (plain_size_ - first_) / kGap + 1;
  }

  size_t markers() const { return markers_; }
  // These are the sizes up to the CRC, without and with the markers.
  size_t plain_size() const { return plain_size_; }
  size_t marked_size() const { return plain_size_ + markers_ * sizeof(Marker); }

  size_t PlainOffset(size_t marker) const { return first_ + marker * kGap; }
  size_t MarkedOffset(size_t marker) const { return first_ + marker * kMarkerInterval; }
  // Returns FPDUPTR: the distance back to the length field, or 0 if that field comes next.
  uint16_t Pointer(size_t marker) const {
    return static_cast<uint16_t>(MarkedOffset(marker) -
                                 (first_ == 0 && marker > 0 ? sizeof(Marker) : 0));
  }

 private:
  static constexpr size_t kGap = kMarkerInterval - sizeof(Marker);

  size_t first_;
  size_t plain_size_;
  size_t markers_ = 0;
};

// Returns the CRC in wire order, which is low byte first.
uint32_t Crc32c(Bytes bytes) {
  return boost::endian::native_to_little(
      ~crc32_iscsi(const_cast<uint8_t*>(bytes.data()), static_cast<int>(bytes.size()), ~0U));
}

}  // namespace

size_t MaxUlpduSize(Framing framing, size_t segment_size) {
  constexpr size_t kMinMulpdu = 128, kMaxMulpdu = 64768;
  const size_t markers =
      framing.markers ? (segment_size + kMarkerInterval - 1) / kMarkerInterval : 0;
  const size_t overhead = kFpduHeaderSize + kCrcSize + markers * sizeof(Marker) + segment_size % 4;
  return std::clamp(segment_size, kMinMulpdu + overhead, kMaxMulpdu + overhead) - overhead;
}

size_t SealFpdu(Framing framing, uint64_t position, size_t ulpdu_size, MutableBytes out) {
  const Layout layout(framing, position, ulpdu_size);
  MutableBytes header = out;
  Put(header, Be16(static_cast<uint16_t>(ulpdu_size)));
  std::fill(&header[ulpdu_size], &out[layout.plain_size()], 0);

  size_t end = layout.plain_size();
  for (size_t i = layout.markers(); i-- > 0; end = layout.PlainOffset(i)) {
    MutableBytes at = out.subspan(layout.MarkedOffset(i));
    std::memmove(&at[sizeof(Marker)], &out[layout.PlainOffset(i)], end - layout.PlainOffset(i));
    Put(at, Marker{.pointer = layout.Pointer(i)});
  }

  MutableBytes trailer = out.subspan(layout.marked_size());
  Put(trailer, framing.crc ? Crc32c(out.first(layout.marked_size())) : 0);
  return layout.marked_size() + kCrcSize;
}

Fpdu ParseFpdu(Framing framing, uint64_t position, Bytes in, MutableBytes spare) {
  if (in.size() < sizeof(Marker) + kFpduHeaderSize) return {};
  Bytes header =
      in.subspan(framing.markers && position % kMarkerInterval == 0 ? sizeof(Marker) : 0);
  const size_t ulpdu_size = Take<Be16>(header);
  const Layout layout(framing, position, ulpdu_size);
  const size_t size = layout.marked_size() + kCrcSize;
  if (in.size() < size) return {};

  Bytes trailer = in.subspan(layout.marked_size());
  if (framing.crc && Take<uint32_t>(trailer) != Crc32c(in.first(layout.marked_size()))) {
    return {Fpdu::Status::kBadCrc};
  }
  if (layout.markers() == 0) return {Fpdu::Status::kGood, size, header.first(ulpdu_size)};

  std::memcpy(spare.data(), in.data(), layout.PlainOffset(0));
  for (size_t i = 0; i < layout.markers(); ++i) {
    Bytes at = in.subspan(layout.MarkedOffset(i));
    if ((Take<Marker>(at).pointer & ~3) != layout.Pointer(i)) return {Fpdu::Status::kBadMarker};
    const size_t end = std::min(layout.PlainOffset(i + 1), layout.plain_size());
    std::memcpy(&spare[layout.PlainOffset(i)], at.data(), end - layout.PlainOffset(i));
  }
  return {Fpdu::Status::kGood, size, spare.subspan(kFpduHeaderSize, ulpdu_size)};
}

}  // namespace verbsd::wire
