#pragma once

#include <algorithm>
#include <optional>

#include "protocol/roce/cm/connection.h"
#include "protocol/verbs/limits.h"
#include "protocol/wire/bth.h"

// Converts between Terms and the fields of REQ (IBTA 12.6.5) and REP (IBTA 12.6.8).
namespace verbsd::roce::cm {

// These are Linux's values: a response may take 4.3 s, and a message is retransmitted 15 times.
inline constexpr uint8_t kResponseTimeout = 20;
inline constexpr uint8_t kMaxRetries = 15;
inline constexpr unsigned kMaxTimeout = 31;
inline constexpr unsigned kFailoverUnsupported = 1;
// A REQ's transport service types (IBTA 12.7.6), and the one extended type.
inline constexpr unsigned kTransportRc = 0, kTransportUc = 1, kTransportExtended = 3;
inline constexpr unsigned kExtendedXrc = 1;

inline uint8_t Byte(unsigned value) { return static_cast<uint8_t>(value); }
inline uint8_t ThreeBits(uint8_t count) { return std::min<uint8_t>(count, 7); }

void SetPrivateData(auto& message, Bytes data) {
  std::ranges::copy(data.first(std::min(data.size(), message.private_data.size())),
                    message.private_data.begin());
}

// A message has no length for its private data, so this returns the whole field.
std::vector<uint8_t> PrivateDataOf(const auto& message) {
  return {message.private_data.begin(), message.private_data.end()};
}

// MakeReq and MakeRep leave the communication IDs, the GUID and the starting PSN to the caller.
// The packet rate stays zero, since the peer would limit its QP to any other.
inline wire::Req MakeReq(Terms terms, const Path& path, ibv_qp_type qp_type) {
  const bool xrc = qp_type == IBV_QPT_XRC_SEND;
  unsigned transport = qp_type == IBV_QPT_UC ? kTransportUc : kTransportRc;
  if (xrc) {
    // These describe a responder, or are for the peer's requester, and XRC has neither.
    terms.responder_resources = terms.retry_count = terms.rnr_retry_count = 0;
    terms.srq = false;
    transport = kTransportExtended;
  }
  wire::Req req{
      .vendor_id = terms.ece.vendor_id,
      .qp = terms.qp,
      .responder_resources = terms.responder_resources,
      .initiator_depth = terms.initiator_depth,
      .timeout_and_transport = Byte(kResponseTimeout << 3 | transport << 1 | terms.flow_control),
      .timeout_and_retries = Byte(kResponseTimeout << 3 | ThreeBits(terms.retry_count)),
      .pkey = wire::kDefaultPkey,
      .mtu_and_rnr_retries = Byte(path.mtu << 4 | ThreeBits(terms.rnr_retry_count)),
      .cm_retries_and_srq = Byte(kMaxRetries << 4 | terms.srq << 3 | (xrc ? kExtendedXrc : 0)),
      .primary = {.local_gid = path.flow.source,
                  .remote_gid = path.flow.destination,
                  .label_and_rate = path.flow.flow_label << 12,
                  .traffic_class = path.flow.traffic_class,
                  .hop_limit = path.flow.hop_limit,
                  .ack_timeout = Byte(path.ack_timeout << 3)}};
  SetPrivateData(req, terms.private_data);
  return req;
}

inline wire::Rep MakeRep(Terms terms, ibv_qp_type qp_type) {
  const bool xrc = qp_type == IBV_QPT_XRC_RECV;
  if (xrc) {
    terms.initiator_depth = 0;
    terms.flow_control = false;
    terms.srq = true;
  }
  wire::Rep rep{
      .vendor_id_high = Byte(terms.ece.vendor_id >> 16),
      .vendor_id_middle = Byte(terms.ece.vendor_id >> 8),
      .vendor_id_low = Byte(terms.ece.vendor_id),
      .responder_resources = terms.responder_resources,
      .initiator_depth = terms.initiator_depth,
      .delay_and_flow_control =
          Byte(verbs::kAckDelay << 3 | kFailoverUnsupported << 1 | terms.flow_control),
      .rnr_retries_and_srq = Byte(ThreeBits(terms.rnr_retry_count) << 5 | terms.srq << 4)};
  (xrc ? rep.eecn : rep.qp) = terms.qp;
  SetPrivateData(rep, terms.private_data);
  return rep;
}

inline wire::Rej MakeRej(wire::CommunicationIds ids, wire::CmSubject subject,
                         wire::RejectReason reason) {
  return {.ids = ids, .subject = subject, .reason = static_cast<uint16_t>(reason)};
}

// A REJ for an invalid path MTU may give the largest valid one in the first four bits of its
// additional reject information (IBTA 12.6.7.2).
inline void SetAcceptableMtu(wire::Rej& rej, ibv_mtu mtu) {
  rej.information_length = 1 << 1;
  rej.information[0] = Byte(mtu << 4);
}

inline std::optional<ibv_mtu> AcceptableMtuOf(const wire::Rej& rej) {
  const int mtu = rej.information[0] >> 4;
  if (rej.information_length >> 1 == 0 || mtu < IBV_MTU_256 || mtu > IBV_MTU_4096) {
    return std::nullopt;
  }
  return static_cast<ibv_mtu>(mtu);
}

// The sender's initiator depth is our responder resources, and vice versa (IBTA 12.7.29).
inline Terms TermsOf(const wire::Req& req, uint32_t ece_options) {
  return {.qp = req.qp,
          .responder_resources = req.initiator_depth,
          .initiator_depth = req.responder_resources,
          .retry_count = Byte(req.timeout_and_retries & 7),
          .rnr_retry_count = Byte(req.mtu_and_rnr_retries & 7),
          .flow_control = (req.timeout_and_transport & 1) != 0,
          .srq = (req.cm_retries_and_srq & 8) != 0,
          .ece = {req.vendor_id, ece_options},
          .private_data = PrivateDataOf(req)};
}

inline Terms TermsOf(const wire::Rep& rep, uint32_t ece_options, ibv_qp_type own_type) {
  const auto vendor_id = static_cast<uint32_t>(rep.vendor_id_high << 16 |
                                               rep.vendor_id_middle << 8 | rep.vendor_id_low);
  return {.qp = own_type == IBV_QPT_XRC_SEND ? rep.eecn : rep.qp,
          .responder_resources = rep.initiator_depth,
          .initiator_depth = rep.responder_resources,
          .rnr_retry_count = Byte(rep.rnr_retries_and_srq >> 5),
          .flow_control = (rep.delay_and_flow_control & 1) != 0,
          .srq = (rep.rnr_retries_and_srq & 0x10) != 0,
          .ece = {vendor_id, ece_options},
          .private_data = PrivateDataOf(rep)};
}

// `flow` leads back to the sender.
inline Path PathOf(const wire::Req& req, wire::Flow flow) {
  flow.flow_label = req.primary.label_and_rate >> 12;
  flow.traffic_class = req.primary.traffic_class;
  return {.flow = flow,
          .mtu = static_cast<ibv_mtu>(std::min(req.mtu_and_rnr_retries >> 4, IBV_MTU_4096 + 1)),
          .ack_timeout = Byte(req.primary.ack_timeout >> 3)};
}

// Returns the type of QP that the passive end needs, or nothing if we lack that transport.
inline std::optional<ibv_qp_type> QpTypeFor(const wire::Req& req) {
  const unsigned transport = req.timeout_and_transport >> 1 & 3;
  if (transport == kTransportRc) return IBV_QPT_RC;
  if (transport == kTransportUc) return IBV_QPT_UC;
  const bool xrc = transport == kTransportExtended && (req.cm_retries_and_srq & 7) == kExtendedXrc;
  return xrc ? std::optional(IBV_QPT_XRC_RECV) : std::nullopt;
}

}  // namespace verbsd::roce::cm
