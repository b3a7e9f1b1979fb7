"""iWARP against a scripted peer, with tshark reading what the daemon sent."""

import collections
import re
import socket
import struct

import pytest

from tests.harness import scripted_rnic as rnic
from tests.harness.capture import dissect, rows_of
from tests.harness.iwarp import OnIwarp, Rig
from tests.harness.lab import ROOT, preloading, run_pair, wait_for
from tests.harness.scripted_rnic import atomic, fpdu, frame, read, tagged, untagged

FATAL, REQUEST_ERROR, ACCESS_ERROR = "event=1", "event=2", "event=3"
FLUSHED = "receive=5"
PLAIN_REPLY = frame(rnic.REPLY, flags=rnic.CRC, revision=1)


@pytest.fixture(scope="module")
def rig(shared_lab):
    return Rig(shared_lab)


def errors_in(path, source):
    """Returns the layer, type and code of each Terminate, as tshark reads them."""
    parts = ("layer etype_rdma etype_ddp etype_llp errcode errcode_rdma errcode_ddp_tagged "
             "errcode_ddp_untagged errcode_llp").split()
    rows = rows_of(path, *(f"iwarp_rdma.term_{part}" for part in parts),
                   where=f"iwarp_rdma.opcode == 7 && ip.src == {source}")
    return [tuple(int(word, 0) for word in row if word) for row in rows]


def expect_terminate(stream, error):
    """Checks the Terminate, and returns what follows its error code."""
    ulpdu = stream.read_ulpdu()
    assert ulpdu[:18] == untagged(rnic.TERMINATE, queue=2)
    assert (ulpdu[18] >> 4, ulpdu[18] & 15, ulpdu[19]) == error
    assert stream.has_ended(), "more came after the Terminate"
    stream.close()
    return ulpdu[20:]


WRAPS = 2 ** 64 - 4
DENIED, INVALID = f"{FLUSHED} {ACCESS_ERROR}", f"{FLUSHED} {REQUEST_ERROR}"
# Each row has the counter, the Terminate's (layer, type, code), a function from Keys to the
# segments that provoke it, and cm-peer's report.
PROVOCATIONS = [
    ("rdmap_protection_invalid_stag", (0, 1, 0), lambda k: [read(k.good ^ 1, k.address)], DENIED),
    ("rdmap_protection_bounds", (0, 1, 1), lambda k: [read(k.good, k.address - 1)], DENIED),
    ("rdmap_protection_access", (0, 1, 2), lambda k: [read(k.no_access, k.address)], DENIED),
    ("rdmap_protection_access", (0, 1, 2), lambda k: [atomic(k.no_access, k.address)], DENIED),
    ("rdmap_protection_access", (0, 1, 2),
     lambda k: [tagged(rnic.WRITE, k.no_access, k.address)], DENIED),
    ("rdmap_protection_other_stream", (0, 1, 3), lambda k: [read(k.other_pd, k.address)], DENIED),
    ("rdmap_protection_wrap", (0, 1, 4), lambda k: [read(k.good, WRAPS)], DENIED),
    ("rdmap_protection_cannot_invalidate", (0, 1, 9),
     lambda k: [untagged(rnic.SEND_INVALIDATE, b"\xff", stag=k.good)], DENIED),
    ("rdmap_operation_version", (0, 2, 5), lambda k: [untagged(rnic.SEND, rdmap=2)], INVALID),
    ("rdmap_operation_opcode", (0, 2, 6), lambda k: [untagged(15)], INVALID),
    ("rdmap_operation_opcode", (0, 2, 6), lambda k: [untagged(rnic.SEND, queue=1)], INVALID),
    ("rdmap_operation_opcode", (0, 2, 6),
     lambda k: [tagged(rnic.READ_RESPONSE, k.good, k.address)], INVALID),
    ("rdmap_operation_stream_fatal", (0, 2, 7), lambda k: [atomic(k.good, k.address + 4)], INVALID),
    ("rdmap_operation_unspecified", (0, 2, 255), lambda k: [read(k.good, k.address)[:-4]], INVALID),
    ("ddp_catastrophic", (1, 0, 0), lambda k: [read(k.good, k.address + 4096)],
     f"{FLUSHED} {FATAL}"),
    ("ddp_tagged_invalid_stag", (1, 1, 0),
     lambda k: [tagged(rnic.WRITE, k.good ^ 1, k.address)], DENIED),
    ("ddp_tagged_bounds", (1, 1, 1), lambda k: [tagged(rnic.WRITE, k.good, k.address - 4)], DENIED),
    ("ddp_tagged_other_stream", (1, 1, 2),
     lambda k: [tagged(rnic.WRITE, k.other_pd, k.address)], DENIED),
    ("ddp_tagged_wrap", (1, 1, 3), lambda k: [tagged(rnic.WRITE, k.good, WRAPS)], DENIED),
    ("ddp_tagged_version", (1, 1, 4),
     lambda k: [tagged(rnic.WRITE, k.good, k.address, ddp=2)], DENIED),
    ("ddp_untagged_queue", (1, 2, 1), lambda k: [untagged(rnic.SEND, queue=4)], INVALID),
    ("ddp_untagged_no_buffer", (1, 2, 2),
     lambda k: [untagged(rnic.SEND), untagged(rnic.SEND, b"\xff", msn=2)],
     f"receive=0 {REQUEST_ERROR}"),
    ("ddp_untagged_no_buffer", (1, 2, 2),
     lambda k: [read(k.good, k.address, msn=msn) for msn in (1, 2)], INVALID),
    ("ddp_untagged_msn", (1, 2, 3), lambda k: [untagged(rnic.SEND, b"\xff", msn=2)], INVALID),
    ("ddp_untagged_offset", (1, 2, 4), lambda k: [untagged(rnic.SEND, b"\xff", offset=4)], INVALID),
    ("ddp_untagged_too_long", (1, 2, 5), lambda k: [untagged(rnic.SEND, b"\xff" * 65)],
     "receive=1"),
    ("ddp_untagged_version", (1, 2, 6), lambda k: [untagged(rnic.SEND, ddp=0)], INVALID),
]


def provoke_by_segment(rig, error, make, seen):
    stream, keys = rig.connect()
    ulpdus = make(keys)
    # A good Write follows, which must not be placed.
    after = [] if error == (1, 0, 0) else [tagged(rnic.WRITE, keys.good, keys.address)]
    stream.send(*map(fpdu, ulpdus + after))
    attached, culprit = expect_terminate(stream, error), ulpdus[-1]
    header = culprit[:14 if culprit[0] & 0x80 else 18]
    if error[1] == 0:
        assert attached == bytes(2)
    elif error[:2] == (0, 1) and culprit[1] & 15 == rnic.READ:
        assert attached == struct.pack("!BxH", 0xe0, len(culprit)) + culprit
    else:
        assert attached == struct.pack("!BxH", 0xc0, len(culprit)) + header
    assert rig.report() == seen


def provoke_by_framing(rig, error, spoil):
    stream, keys = rig.connect()
    stream.send(spoil(tagged(rnic.WRITE, keys.good, keys.address)))
    expect_terminate(stream, error)
    assert rig.report() == f"{FLUSHED} {FATAL}"


def provoke_by_reply(rig, error, word):
    with rig.connecting() as (caller, accept):
        stream = accept()
        stream.read_frame()
        stream.send(frame(rnic.REPLY, word=word))
        expect_terminate(stream, error)
    assert "refused: Protocol error" in caller.finish()


def provoke_by_local_failure(rig):
    stream, _ = rig.connect(b"bad-lkey", word=rnic.PEER_TO_PEER | rnic.RTR_WRITE)
    stream.send(fpdu(tagged(rnic.WRITE, 0, 0, b"")))
    expect_terminate(stream, (0, 0, 0))
    assert rig.report() == f"send=4 {FLUSHED}"


def test_each_terminate_that_we_can_send(lab):
    rig, path = Rig(lab), lab.dir / "terminates.pcap"
    with rig.capturing(path):
        for _, *provocation in PROVOCATIONS:
            provoke_by_segment(rig, *provocation)
        provoke_by_local_failure(rig)
        provoke_by_framing(rig, (2, 0, 2), lambda ulpdu: fpdu(ulpdu)[:-4] + bytes(4))
        provoke_by_reply(rig, (2, 0, 6), word=rnic.PEER_TO_PEER | rnic.RTR_WRITE | 500)
        provoke_by_reply(rig, (2, 0, 7), word=rnic.PEER_TO_PEER)
        provoke_by_reply(rig, (2, 0, 7), word=rnic.RTR_WRITE | 1 << 16)
    assert errors_in(path, rig.host.ipv4) == \
        [row[1] for row in PROVOCATIONS] + [(0, 0, 0), (2, 0, 2), (2, 0, 6)] + [(2, 0, 7)] * 2

    sent = {name.removeprefix("terminate_sent_"): value
            for name, value in rig.host.counters().items() if name.startswith("terminate_sent_")}
    assert sent == dict(collections.Counter(row[0] for row in PROVOCATIONS)) | {
        "rdmap_catastrophic": 1, "mpa_crc": 1, "mpa_ird": 1, "mpa_rtr": 2, "mpa_marker": 0}
    assert "sent TERMINATE 0/1/0x00 (RDMAP: invalid STag): the peer used an rkey that is wrong" \
        in rig.host.daemon.output


def test_the_event_of_a_terminate_precedes_the_disconnection_even_if_it_is_slow_to_write(lab):
    _, *provocation = PROVOCATIONS[0]
    provoke_by_segment(Rig(lab, prefix=preloading("slow-calls")), *provocation)


def test_a_wrong_marker_is_terminated(lab):
    rig, path = Rig(lab, "--iwarp-markers", "on"), lab.dir / "marker.pcap"
    # If either end asks for markers, tshark expects them in both directions, so both ask.
    with rig.capturing(path):
        stream, keys = rig.connect(flags=rnic.CRC | rnic.MARKERS, revision=1)
        stream.send(fpdu(tagged(rnic.WRITE, keys.good, keys.address), marker=b"\0\0\0\x08"))
        assert stream.file.read() == fpdu(untagged(rnic.TERMINATE, b"\x20\x03\0\0", queue=2),
                                          marker=bytes(4))
        assert rig.report() == f"{FLUSHED} {FATAL}"
    assert errors_in(path, rig.host.ipv4) == [(2, 0, 3)]
    assert rig.host.counters()["terminate_sent_mpa_marker"] == 1


def test_each_terminate_that_comes_is_counted_and_not_answered(rig):
    table = (ROOT / "protocol/terminate_errors.h").read_text()
    rows = re.findall(r'0x(\w{4}), "(\w+)"', table)
    assert len(rows) == sum(name.startswith("terminate_rcvd_") for name in rig.host.counters())
    for number, name in rows:
        stream, _ = rig.connect()
        stream.send(fpdu(untagged(rnic.TERMINATE, bytes.fromhex(number) + bytes(2), queue=2)))
        assert stream.has_ended()
        event = {"01": ACCESS_ERROR, "11": ACCESS_ERROR, "02": REQUEST_ERROR,
                 "12": REQUEST_ERROR}.get(number[:2], FATAL)
        assert rig.report() == f"{FLUSHED} {event}"
        assert rig.host.counters()[f"terminate_rcvd_{name}"] == 1


@pytest.mark.parametrize("form, first", [
    (rnic.RTR_READ, read(1, 0, size=0)), (rnic.RTR_WRITE, tagged(rnic.WRITE, 1, 0, b"")),
    (rnic.RTR_SEND, untagged(rnic.SEND))], ids=["read", "write", "send"])
def test_our_first_fpdu_is_the_rtr_that_the_responder_picks(rig, form, first):
    with rig.connecting() as (caller, accept):
        stream = accept()
        flags, revision, data = stream.read_frame()
        assert (flags, revision, data[4:]) == (rnic.CRC | rnic.ENHANCED, 2, b"send")
        stream.send(frame(rnic.REPLY, word=rnic.PEER_TO_PEER | form | rnic.RTR_SEND | 1 << 16))
        assert stream.read_ulpdu() == first
        msn = 2 if form == rnic.RTR_SEND else 1
        assert stream.read_ulpdu() == untagged(rnic.SEND, bytes(64), msn=msn)
        stream.close()
    assert caller.finish() == "ended: send=0\n"


def test_atomics_and_immediate_data_are_as_rfc_7306_has_them(rig):
    stream, keys = rig.connect(flags=rnic.CRC, revision=1)
    for msn, before in enumerate((0, 0x81c1, 0x0282), 1):
        stream.send(fpdu(atomic(keys.good, keys.address, 0x81c1, mask=0x8080, msn=msn)))
        response = struct.pack("!IQ", msn, before)
        assert stream.read_ulpdu() == untagged(rnic.ATOMIC_RESPONSE, response, queue=3, msn=msn)
    stream.send(fpdu(untagged(rnic.IMMEDIATE, bytes(8))))
    stream.close()
    assert rig.report() == "receive=0 written"


def test_a_stream_that_is_cut_or_reset_ends_only_its_connection(rig):
    before = rig.host.counters()["connections_lost"]
    stream, keys = rig.connect()
    stream.send(fpdu(tagged(rnic.WRITE, keys.good, keys.address))[:-1])
    stream.close()
    assert rig.report() == f"{FLUSHED} {FATAL}"
    stream, _ = rig.connect()
    stream.tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stream.close()
    assert rig.report() == f"{FLUSHED} {FATAL}"
    assert rig.host.counters()["connections_lost"] == before + 2


def drop_sends(host):
    """Drops the packets that carry a Send. An MPA request or reply is shorter, and passes."""
    host.run("nft", "add table ip hold; add chain ip hold input { type filter hook "
             "input priority 0; }; add rule ip hold input ip length > 120 drop")


def test_a_send_that_has_completed_outlives_its_program(rig):
    """The Send's first transmission is lost, and the peer sends more after the program has gone."""
    with rig.connecting() as (caller, accept):
        stream = accept()
        stream.read_frame()
        drop_sends(rig.outside)
        before = rig.host.counters()["rdma_sends"]
        stream.send(PLAIN_REPLY)
        rig.host.until_counted("rdma_sends", before + 1)
        caller.stop()
        wait_for(lambda: not rig.host.resources().get("qps"), "the QP to go")
        stream.send(fpdu(tagged(rnic.WRITE, 1, 0, b"")))
        rig.outside.run("nft", "delete table ip hold")
        assert stream.read_ulpdu() == untagged(rnic.SEND, bytes(64))
        assert stream.has_ended()


def test_only_so_many_sockets_outlive_their_programs(lab):
    rig = Rig(lab, "--workers", "1")
    drop_sends(rig.outside)
    idle, streams = rig.host.descriptors(), []
    for number in range(1, 141):
        with rig.connecting() as (caller, accept):
            streams.append(accept())
            streams[-1].read_frame()
            streams[-1].send(PLAIN_REPLY)
            rig.host.until_counted("rdma_sends", number)
            caller.stop()
    wait_for(lambda: not rig.host.resources().get("qps"), "the QPs to go")
    assert idle + 10 < rig.host.descriptors() < idle + 135


def test_urgent_data_does_not_stall_a_stream(rig):
    stream, keys = rig.connect()
    write = fpdu(tagged(rnic.WRITE, keys.good, keys.address))
    stream.tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    stream.tcp.send(write[:20], socket.MSG_OOB)
    stream.send(write[20:], write)
    expect_terminate(stream, (2, 0, 2))
    assert rig.report() == f"{FLUSHED} {FATAL}"


def test_a_peer_that_closes_on_revision_2_is_asked_again_in_revision_1(rig):
    with rig.connecting() as (caller, accept):
        for revision in (2, 1):
            stream = accept()
            assert stream.read_frame()[1] == revision
            if revision == 1:
                stream.send(frame(rnic.REPLY, flags=0, revision=1))
                assert stream.read_ulpdu() == untagged(rnic.SEND, bytes(64))
            stream.close()
    assert caller.finish() == "ended: send=0\n"
    assert rig.host.counters()["mpa_fallbacks"] == 1


def test_a_startup_that_is_bad_or_silent_is_dropped(lab):
    rig = Rig(lab, "--iwarp-timeout-ms", "500")
    good = frame(rnic.REQUEST)
    openings = [b"GET /index HTTP/1.1\r\n", frame(rnic.REPLY), frame(rnic.REQUEST, revision=3),
                good[:18] + b"\x02\x01", good[:18] + b"\0\2", good[:-1], b""]
    streams = [rig.dial() for _ in openings]
    for stream, opening in zip(streams, openings):
        stream.send(opening)
    assert all(stream.has_ended() for stream in streams)
    rig.host.until_counted("mpa_startup_errors", len(openings))
    with rig.connecting() as (caller, _):
        assert "refused: Connection timed out" in caller.finish()
    rig.connect()[0].close()
    assert rig.report() == FLUSHED


def test_tshark_accepts_our_markers_and_crcs(lab):
    rig, path = Rig(lab, "--iwarp-markers", "on"), lab.dir / "rping.pcap"
    rig.server.stop()
    rig.outside.start_daemon("--iwarp-markers", "on")
    common = f"-a {rig.host.ipv4} -C 5 -V -S 300"
    with rig.capturing(path):
        run_pair(rig.host, OnIwarp(rig.outside), f"rping -s {common}", f"rping -c {common}")
    details = dissect(path, "-O", "iwarp_mpa")
    assert details.count("(Good CRC32)") >= 25 and "Bad CRC32" not in details
    assert len(re.findall(r"FPDU back pointer: [1-9]", details)) >= 4
