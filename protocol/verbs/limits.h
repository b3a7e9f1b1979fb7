#pragma once

#include <cstdint>

// The limits that ibv_query_device reports, unless the settings lower them for a user. Object
// counts are per device context.
namespace verbsd::verbs {

inline constexpr uint32_t kMaxMessageSize = 1U << 31;
inline constexpr uint32_t kMaxSge = 32;
inline constexpr uint32_t kMaxInlineData = 1024;
inline constexpr uint32_t kMaxQueueDepth = 1 << 15;
inline constexpr uint32_t kMaxCqe = (1 << 22) - 1;
inline constexpr uint32_t kMaxReadsAndAtomics = 128;
inline constexpr uint32_t kMaxQps = 1 << 15;
inline constexpr uint32_t kMaxCqs = 1 << 16;
inline constexpr uint32_t kMaxSrqs = 1 << 15;
inline constexpr uint32_t kMaxPds = 1 << 16;
inline constexpr uint32_t kMaxAhs = 1 << 16;
inline constexpr uint32_t kMaxMrs = 1 << 20;
inline constexpr uint32_t kMaxMws = 1 << 20;
inline constexpr uint32_t kMaxMulticastGroups = 1024;
inline constexpr uint32_t kMaxQpsPerGroup = 64;
inline constexpr uint32_t kGidTableSize = 128;
inline constexpr uint8_t kPortNumber = 1;
// The Local CA ACK Delay, as an IbTimeout exponent. It is long because a worker can be descheduled.
inline constexpr uint8_t kAckDelay = 15;

}  // namespace verbsd::verbs
