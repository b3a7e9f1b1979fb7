#pragma once

#include <cstdint>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/digests.h"
#include "protocol/roce/path.h"
#include "protocol/verbs/work_request.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce {

// Some consecutive packets of a message (IBTA 9.7.3.3).
struct MessagePart {
  wire::OpcodeFamily family;
  uint32_t length;  // Of the whole message.
  uint32_t index;   // Of the part's first packet in the message.
  uint32_t count;
  bool solicited = false;
  bool ends_with_ack_request = false;
  bulk::Digests* digests = nullptr;  // If set, it records each payload.
};

// Sends the part. `packet` has the first PSN, and any headers that the opcodes
// may need. Returns the packets sent, which are fewer after a bad key or a memory fault.
uint32_t SendPart(QueuePair& qp, PacketWriter& writer, const MessagePart& part,
                  wire::Packet& packet, verbs::Gather& data, const Allowance& allowance);

// Returns the size of the UDP payload that would hold all of a SEND or WRITE.
size_t SizeAsOnePacket(const verbs::SendRequest& request);

// Sends `count` packets of a SEND or WRITE, starting with packet `index` as
// `psn`. Returns the packets sent: fewer after a bad L_Key or a memory fault, which fails the WR.
uint32_t SendSegments(QueuePair& qp, PacketWriter& writer, verbs::SendRequest& request,
                      uint32_t index, uint32_t count, wire::Psn psn,
                      const Allowance& allowance = {});

}  // namespace verbsd::roce
