#pragma once

#include <algorithm>

#include "protocol/roce/cm/connection.h"
#include "protocol/verbs/limits.h"
#include "protocol/wire/bth.h"

// Converts between Terms and the fields of REQ (IBTA 12.6.5) and REP (IBTA 12.6.8).
namespace verbsd::roce::cm {

// These are Linux's values: a response may take 4.3 s, and a message is retransmitted 15 times.
inline constexpr uint8_t kResponseTimeout = 20;
inline constexpr uint8_t kMaxRetries = 15;
inline constexpr uint32_t kRate10Gbps = 3;
inline constexpr unsigned kFailoverUnsupported = 1;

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
inline wire::Req MakeReq(const Terms& terms, const Path& path) {
  wire::Req req{.qp = terms.qp,
                .responder_resources = terms.responder_resources,
                .initiator_depth = terms.initiator_depth,
                .timeout_and_transport = Byte(kResponseTimeout << 3 | terms.flow_control),
                .timeout_and_retries = Byte(kResponseTimeout << 3 | ThreeBits(terms.retry_count)),
                .pkey = wire::kDefaultPkey,
                .mtu_and_rnr_retries = Byte(path.mtu << 4 | ThreeBits(terms.rnr_retry_count)),
                .cm_retries_and_srq = Byte(kMaxRetries << 4 | terms.srq << 3),
                .primary = {.local_gid = path.flow.source,
                            .remote_gid = path.flow.destination,
                            .label_and_rate = path.flow.flow_label << 12 | kRate10Gbps,
                            .traffic_class = path.flow.traffic_class,
                            .hop_limit = path.flow.hop_limit,
                            .ack_timeout = Byte(path.ack_timeout << 3)}};
  SetPrivateData(req, terms.private_data);
  return req;
}

inline wire::Rep MakeRep(const Terms& terms) {
  wire::Rep rep{
      .qp = terms.qp,
      .responder_resources = terms.responder_resources,
      .initiator_depth = terms.initiator_depth,
      .delay_and_flow_control =
          Byte(verbs::kAckDelay << 3 | kFailoverUnsupported << 1 | terms.flow_control),
      .rnr_retries_and_srq = Byte(ThreeBits(terms.rnr_retry_count) << 5 | terms.srq << 4)};
  SetPrivateData(rep, terms.private_data);
  return rep;
}

inline wire::Rej MakeRej(wire::CommunicationIds ids, wire::CmSubject subject,
                         wire::RejectReason reason) {
  return {.ids = ids, .subject = subject, .reason = static_cast<uint16_t>(reason)};
}

// The sender's initiator depth is our responder resources, and vice versa (IBTA 12.7.29).
inline Terms TermsOf(const wire::Req& req) {
  return {.qp = req.qp,
          .responder_resources = req.initiator_depth,
          .initiator_depth = req.responder_resources,
          .retry_count = Byte(req.timeout_and_retries & 7),
          .rnr_retry_count = Byte(req.mtu_and_rnr_retries & 7),
          .flow_control = (req.timeout_and_transport & 1) != 0,
          .srq = (req.cm_retries_and_srq & 8) != 0,
          .private_data = PrivateDataOf(req)};
}

inline Terms TermsOf(const wire::Rep& rep) {
  return {.qp = rep.qp,
          .responder_resources = rep.initiator_depth,
          .initiator_depth = rep.responder_resources,
          .rnr_retry_count = Byte(rep.rnr_retries_and_srq >> 5),
          .flow_control = (rep.delay_and_flow_control & 1) != 0,
          .srq = (rep.rnr_retries_and_srq & 0x10) != 0,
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

inline bool IsForRc(const wire::Req& req) { return (req.timeout_and_transport & 6) == 0; }

}  // namespace verbsd::roce::cm
