#pragma once

#include <cstdint>
#include <optional>

#include "protocol/bytes.h"
#include "protocol/wire/cm_mad.h"

// The headers of the bulk leg, which is verbsd's own. docs/bulk-leg.md is its specification.
namespace verbsd::wire {

inline constexpr uint8_t kBulkVersion = 3;

// The bulk extended transport header follows the BTH of every packet on the leg.
struct Beth {
  uint8_t attempt = 0;
  Be24 bsn;
};
static_assert(sizeof(Beth) == 4);

// The status header. Its payload has a bit for each BSN from `expected` on, lowest bit first.
struct Seth {
  // The kind of packet whose BETH this status packet echoes.
  enum class Echo : uint8_t { kNothing = 0, kData = 1, kResync = 2 };

  uint8_t version = kBulkVersion;
  Be24 expected;
  Echo echo = Echo::kNothing;
  uint8_t duplicates = 0;
  Be16 reserved;
  Be16 span;    // The QP may use this many BSNs from `expected` on.
  Be16 window;  // The QP's host may have this many packets queued in the network.
};
static_assert(sizeof(Seth) == 12);

// The data of a vendor-class MAD, which a standard peer discards.
struct BulkOffer {
  static constexpr uint8_t kManagementClass = 0x0f;
  static constexpr uint16_t kAttribute = 0xff01;
  static constexpr Octets<8> kSignature{'v', 'e', 'r', 'b', 's', 'd', 'B', 'L'};

  Octets<8> signature = kSignature;
  uint8_t lowest_version = kBulkVersion;
  BeQpNumber destination_qp;
  uint8_t highest_version = kBulkVersion;
  BeQpNumber source_qp;

  Mad ToMad() const {
    Mad mad{.management_class = kManagementClass, .class_version = 1, .attribute_id = kAttribute};
    MutableBytes data = mad.data;
    Put(data, *this);
    return mad;
  }

  static std::optional<BulkOffer> In(const Mad& mad) {
    Bytes data = mad.data;
    const auto offer = Take<BulkOffer>(data);
    const bool ours = mad.management_class == kManagementClass && mad.attribute_id == kAttribute &&
                      offer.signature == kSignature;
    return ours ? std::optional(offer) : std::nullopt;
  }
};
static_assert(sizeof(BulkOffer) == 16);

}  // namespace verbsd::wire
