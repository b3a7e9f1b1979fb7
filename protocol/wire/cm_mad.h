#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/bytes.h"
#include "protocol/wire/identifiers.h"
#include "protocol/wire/ip_address.h"

// The connection manager's management datagrams (IBTA 12.6 to 12.11). A field that packs several
// values lists them from its top bit down, with their widths.
namespace verbsd::wire {

inline constexpr uint32_t kGeneralServicesQkey = 0x80010000;

template <size_t N>
using Octets = std::array<uint8_t, N>;
using Guid = Octets<8>;

enum class CmAttribute : uint16_t {
  kReq = 0x10,
  kMra = 0x11,
  kRej = 0x12,
  kRep = 0x13,
  kRtu = 0x14,
  kDreq = 0x15,
  kDrep = 0x16,
  kSidrReq = 0x17,
  kSidrRep = 0x18,
};

struct Mad {
  uint8_t base_version = 1;
  uint8_t management_class = 0x07;
  uint8_t class_version = 2;
  uint8_t method = 0x03;  // Send.
  Be32 status;
  Be64 transaction;
  Be16 attribute_id;
  Be16 reserved;
  Be32 modifier;  // In a REQ or a REP, the ECE options.
  Octets<232> data{};

  template <typename Message>
  static Mad Of(uint64_t transaction, const Message& message, uint32_t modifier = 0) {
    return {.transaction = transaction,
            .attribute_id = static_cast<uint16_t>(Message::kAttribute),
            .modifier = modifier,
            .data = std::bit_cast<Octets<232>>(message)};
  }

  bool is_cm() const {
    return base_version == Mad{}.base_version && management_class == Mad{}.management_class &&
           class_version == Mad{}.class_version && method == Mad{}.method;
  }
  CmAttribute attribute() const { return static_cast<CmAttribute>(uint16_t{attribute_id}); }

  template <typename Message>
  Message As() const {
    return std::bit_cast<Message>(data);
  }
};
static_assert(sizeof(Mad) == 256);

// Every connection message except REQ starts with these. "Local" means the sender.
struct CommunicationIds {
  Be32 local;
  Be32 remote;
};

struct CmPath {
  Be16 local_lid = 0xffff;  // The permissive LID: Ethernet has none.
  Be16 remote_lid = 0xffff;
  IpAddress local_gid;
  IpAddress remote_gid;
  Be32 label_and_rate;  // Flow label 20, reserved 6, packet rate 6.
  uint8_t traffic_class = 0;
  uint8_t hop_limit = 0;
  uint8_t service_level = 0;
  uint8_t ack_timeout = 0;  // Timeout 5, reserved 3.
};

struct Req {
  static constexpr auto kAttribute = CmAttribute::kReq;
  Be32 local_id;
  uint8_t reserved = 0;
  Be24 vendor_id;
  Be64 service_id;
  Guid guid{};
  Be32 reserved2;
  Be32 qkey;
  BeQpNumber qp;
  uint8_t responder_resources = 0;
  Be24 local_eecn;
  uint8_t initiator_depth = 0;
  Be24 remote_eecn;
  uint8_t timeout_and_transport = 0;  // Remote CM timeout 5, transport 2, flow control 1.
  Be24 starting_psn;
  uint8_t timeout_and_retries = 0;  // Local CM timeout 5, retry count 3.
  Be16 pkey;
  uint8_t mtu_and_rnr_retries = 0;  // Path MTU 4, RDC 1, RNR retry count 3.
  uint8_t cm_retries_and_srq = 0;   // CM retries 4, SRQ 1, extended transport 3.
  CmPath primary;
  Octets<sizeof(CmPath)> alternate{};
  Octets<92> private_data{};
};

// The message that an MRA or a REJ answers, in the top two bits of its `subject`.
enum class CmSubject : uint8_t { kReq = 0 << 6, kRep = 1 << 6, kOther = 2 << 6 };

struct Mra {
  static constexpr auto kAttribute = CmAttribute::kMra;
  CommunicationIds ids;
  CmSubject subject{};
  uint8_t service_timeout = 0;  // Timeout 5, reserved 3.
  Octets<222> private_data{};
};

enum class RejectReason : uint16_t {
  kTimeout = 4,
  kInvalidCommunicationId = 6,
  kInvalidServiceId = 8,
  kInvalidTransport = 9,
  kStaleConnection = 10,
  kInvalidPathMtu = 26,
  kConsumer = 28,
  kVendorOption = 35,
};

struct Rej {
  static constexpr auto kAttribute = CmAttribute::kRej;
  CommunicationIds ids;
  CmSubject subject{};
  uint8_t information_length = 0;  // Length 7, reserved 1.
  Be16 reason;
  Octets<72> information{};
  Octets<148> private_data{};
};

struct Rep {
  static constexpr auto kAttribute = CmAttribute::kRep;
  CommunicationIds ids;
  Be32 qkey;
  BeQpNumber qp;
  uint8_t vendor_id_high = 0;
  BeQpNumber eecn;  // XRC has its target QP here.
  uint8_t vendor_id_middle = 0;
  Be24 starting_psn;
  uint8_t vendor_id_low = 0;
  uint8_t responder_resources = 0;
  uint8_t initiator_depth = 0;
  uint8_t delay_and_flow_control = 0;  // Target ACK delay 5, failover 2, flow control 1.
  uint8_t rnr_retries_and_srq = 0;     // RNR retry count 3, SRQ 1, reserved 4.
  Guid guid{};
  Octets<196> private_data{};
};

struct Rtu {
  static constexpr auto kAttribute = CmAttribute::kRtu;
  CommunicationIds ids;
  Octets<224> private_data{};
};

struct Dreq {
  static constexpr auto kAttribute = CmAttribute::kDreq;
  CommunicationIds ids;
  BeQpNumber remote_qp;
  uint8_t reserved = 0;
  Octets<220> private_data{};
};

struct Drep {
  static constexpr auto kAttribute = CmAttribute::kDrep;
  CommunicationIds ids;
  Octets<224> private_data{};
};

struct SidrReq {
  static constexpr auto kAttribute = CmAttribute::kSidrReq;
  Be32 request_id;
  Be16 pkey;
  Be16 reserved;
  Be64 service_id;
  Octets<216> private_data{};
};

enum class SidrStatus : uint8_t { kSuccess = 0, kUnsupported = 1, kRejected = 2 };

struct SidrRep {
  static constexpr auto kAttribute = CmAttribute::kSidrRep;
  Be32 request_id;
  SidrStatus status{};
  Octets<3> reserved{};
  BeQpNumber qp;
  uint8_t reserved2 = 0;
  Be64 service_id;
  Be32 qkey;
  Octets<72> information{};
  Octets<136> private_data{};
};

// The RDMA IP CM service puts this at the front of a request's private data (annex A11.4).
struct IpCmHeader {
  uint8_t version = 0;
  uint8_t ip_version = 0;  // Version 4, reserved 4.
  Be16 source_port;
  IpAddress source;
  IpAddress destination;

  // Unlike in a GID, an IPv4 address here follows twelve zeros.
  static IpCmHeader For(IpAddress source, uint16_t source_port, IpAddress destination) {
    const bool v4 = destination.is_v4();
    if (v4) source.bytes[10] = source.bytes[11] = destination.bytes[10] = destination.bytes[11] = 0;
    return {0, static_cast<uint8_t>((v4 ? 4 : 6) << 4), source_port, source, destination};
  }

  bool is_valid() const { return version == 0 && (ip_version >> 4 == 4 || ip_version >> 4 == 6); }
  IpAddress Restore(const IpAddress& field) const {
    return ip_version >> 4 == 4 ? IpAddress::FromV4(field.v4()) : field;
  }
};
static_assert(sizeof(IpCmHeader) == 36);

}  // namespace verbsd::wire
