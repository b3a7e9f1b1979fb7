#pragma once

// The errors that a Terminate can report (RFC 5040 4.8, RFC 5041 7.2, RFC 5044 8, RFC 6581 8). Each
// row has an identifier, the layer, type and code as on the wire, a counter name and a description.
// clang-format off
#define VERBSD_SENT_TERMINATES(X) \
  X(RdmapCatastrophic, 0x0000, "rdmap_catastrophic", "RDMAP: local failure") \
  X(RdmapInvalidStag, 0x0100, "rdmap_protection_invalid_stag", "RDMAP: invalid STag") \
  X(RdmapBounds, 0x0101, "rdmap_protection_bounds", "RDMAP: out of the STag's bounds") \
  X(RdmapAccess, 0x0102, "rdmap_protection_access", "RDMAP: the STag does not allow the access") \
  X(RdmapOtherStream, 0x0103, "rdmap_protection_other_stream", "RDMAP: the STag is another stream's") \
  X(RdmapWrap, 0x0104, "rdmap_protection_wrap", "RDMAP: the tagged offset wraps") \
  X(RdmapCannotInvalidate, 0x0109, "rdmap_protection_cannot_invalidate", "RDMAP: the STag cannot be invalidated") \
  X(RdmapVersion, 0x0205, "rdmap_operation_version", "RDMAP: invalid version") \
  X(RdmapOpcode, 0x0206, "rdmap_operation_opcode", "RDMAP: unexpected opcode") \
  X(RdmapStreamFatal, 0x0207, "rdmap_operation_stream_fatal", "RDMAP: an operation is fatal to the stream") \
  X(RdmapUnspecified, 0x02ff, "rdmap_operation_unspecified", "RDMAP: unspecified error in an operation") \
  X(DdpCatastrophic, 0x1000, "ddp_catastrophic", "DDP: local failure") \
  X(TaggedInvalidStag, 0x1100, "ddp_tagged_invalid_stag", "DDP: invalid STag") \
  X(TaggedBounds, 0x1101, "ddp_tagged_bounds", "DDP: out of the STag's bounds") \
  X(TaggedOtherStream, 0x1102, "ddp_tagged_other_stream", "DDP: the STag is another stream's") \
  X(TaggedWrap, 0x1103, "ddp_tagged_wrap", "DDP: the tagged offset wraps") \
  X(TaggedVersion, 0x1104, "ddp_tagged_version", "DDP: invalid version in a tagged segment") \
  X(UntaggedQueue, 0x1201, "ddp_untagged_queue", "DDP: invalid queue number") \
  X(UntaggedNoBuffer, 0x1202, "ddp_untagged_no_buffer", "DDP: no buffer for the message") \
  X(UntaggedMsn, 0x1203, "ddp_untagged_msn", "DDP: the message number is out of range") \
  X(UntaggedOffset, 0x1204, "ddp_untagged_offset", "DDP: invalid message offset") \
  X(UntaggedTooLong, 0x1205, "ddp_untagged_too_long", "DDP: the message is too long for its buffer") \
  X(UntaggedVersion, 0x1206, "ddp_untagged_version", "DDP: invalid version in an untagged segment") \
  X(MpaCrc, 0x2002, "mpa_crc", "MPA: wrong CRC") \
  X(MpaMarker, 0x2003, "mpa_marker", "MPA: a marker and a length disagree") \
  X(MpaIrd, 0x2006, "mpa_ird", "MPA: not enough IRD") \
  X(MpaRtr, 0x2007, "mpa_rtr", "MPA: no ready-to-receive form in common")

#define VERBSD_RECEIVE_ONLY_TERMINATES(X) \
  X(RdmapProtection, 0x01ff, "rdmap_protection_unspecified", "RDMAP: unspecified protection error") \
  X(RdmapGlobalFatal, 0x0208, "rdmap_operation_global_fatal", "RDMAP: an operation is fatal to all streams") \
  X(RdmapBadInvalidate, 0x0209, "rdmap_operation_cannot_invalidate", "RDMAP: invalidating is not possible") \
  X(MpaLost, 0x2001, "mpa_lost", "MPA: the TCP connection is lost") \
  X(MpaFrame, 0x2004, "mpa_frame", "MPA: invalid request or reply frame") \
  X(MpaCatastrophic, 0x2005, "mpa_catastrophic", "MPA: local failure") \
  X(Unknown, 0xffff, "unknown", "an error that no RFC names")
// clang-format on
