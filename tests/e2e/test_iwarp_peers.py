"""What the daemon does for each make of iWARP peer, which a script plays."""

import struct

import pytest

from tests.harness import scripted_rnic as rnic
from tests.harness.capture import rows_of
from tests.harness.iwarp import Rig
from tests.harness.lab import wait_for
from tests.harness.scripted_rnic import fpdu, frame, read, tagged, untagged

# These are the words that each make puts in its MPA frame, with an IRD of one.
SIW_REPLY = rnic.PEER_TO_PEER | rnic.RTR_WRITE | 1 << 16
INTEL_REQUEST = rnic.PEER_TO_PEER | rnic.RTR_WRITE | rnic.RTR_READ | 1 << 16
EMPTY_WRITE = tagged(rnic.WRITE, 1, 0, b"")
EMPTY_RESPONSE = fpdu(tagged(rnic.READ_RESPONSE, 1, 0, b""))
MESSAGE = untagged(rnic.SEND, bytes(64))


@pytest.fixture(scope="module")
def rig(shared_lab):
    return Rig(shared_lab)


def end_program(rig, caller):
    caller.stop()
    wait_for(lambda: not rig.host.resources().get("qps"), "the QP to go")


def reply_as_a_slow_siw(stream):
    """Returns once the daemon has shown that it sends only empty Writes until it is answered."""
    stream.send(frame(rnic.REPLY, word=SIW_REPLY))
    assert [stream.read_ulpdu() for _ in range(5)] == \
        [EMPTY_WRITE, read(1, 0, size=0)] + [EMPTY_WRITE] * 3


def answer_probe(stream):
    """Returns what follows the empty Writes, or None for the end of the stream."""
    stream.send(EMPTY_RESPONSE)
    while stream.file.peek(1):
        if (ulpdu := stream.read_ulpdu()) != EMPTY_WRITE:
            return ulpdu
    return None


def test_siw_gets_no_message_until_it_has_read_the_rtr(rig):
    with rig.connecting() as (caller, accept):
        stream = accept()
        stream.read_frame()
        reply_as_a_slow_siw(stream)
        assert answer_probe(stream) == MESSAGE
        stream.close()
    assert caller.finish() == "ended: send=0\n"


@pytest.mark.parametrize("when", ["before-the-reply", "after-the-reply"])
def test_siw_sees_no_end_until_it_has_read_the_rtr(rig, when):
    with rig.connecting() as (caller, accept):
        stream = accept()
        stream.read_frame()
        if when == "before-the-reply":
            end_program(rig, caller)
        reply_as_a_slow_siw(stream)
        end_program(rig, caller)
        # A stream that had ended would have no more Writes than were sent by now.
        sent_so_far = stream.bytes_waiting() // len(fpdu(EMPTY_WRITE))
        assert {stream.read_ulpdu() for _ in range(sent_so_far + 1)} == {EMPTY_WRITE}
        assert answer_probe(stream) is None


def test_siw_sees_no_end_until_it_has_finished_sending(rig):
    before = rig.host.counters()["rcvd_pkts"]
    with rig.connecting() as (caller, accept):
        stream = accept()
        stream.read_frame()
        reply_as_a_slow_siw(stream)
        assert answer_probe(stream) == MESSAGE
        stream.send(fpdu(EMPTY_WRITE))
        wait_for(lambda: rig.host.counters()["rcvd_pkts"] >= before + 2, "the Write to be read")
        end_program(rig, caller)
        assert stream.read_ulpdu() == read(1, 0, size=0, msn=2)
        assert answer_probe(stream) is None


def test_disconnecting_from_a_silent_peer_flushes_and_is_no_error(rig):
    with rig.connecting("disconnect") as (caller, accept):
        stream = rnic.establish(accept())
        assert caller.finish() == "ended: receive=5\n"
        assert stream.has_ended()


def test_an_acceptor_raises_its_ird_and_lists_each_rtr_that_is_offered(rig):
    every = rnic.PEER_TO_PEER | rnic.RTR_SEND | rnic.RTR_WRITE | rnic.RTR_READ
    for asked, granted in ((0, 1), (9, 9), (500, 128), (0x3fff, 0x3fff)):
        stream = rig.dial()
        stream.send(frame(rnic.REQUEST, word=every | 1 << 16 | asked))
        assert stream.read_frame()[2][:4] == struct.pack("!I", every | granted << 16 | 1)
        stream.close()
        rig.report()


def test_a_reject_keeps_the_model_and_has_the_depths(rig):
    stream = rig.dial()
    stream.send(frame(rnic.REQUEST, b"reject", word=INTEL_REQUEST | 5))
    word = struct.pack("!I", rnic.PEER_TO_PEER | rnic.RTR_WRITE | rnic.RTR_READ | 5 << 16 | 1)
    assert stream.read_frame() == (rnic.CRC | rnic.ENHANCED | rnic.REJECT, 2, word + b"reject")


def test_intels_rnic_gets_each_fpdu_in_a_segment_of_its_own(lab):
    rig, path = Rig(lab), lab.dir / "aligned.pcap"
    rig.host.ip(f"link set {rig.host.netdev} gso_max_segs 1")
    with rig.capturing(path):
        stream, keys = rig.connect(word=INTEL_REQUEST | 8)
        stream.send(*(fpdu(read(keys.good, keys.address, 3000, msn)) for msn in range(1, 9)))
        fpdus = [fpdu(stream.read_ulpdu()) for _ in range(8 * 3)]
    segments = rows_of(path, "tcp.seq", "tcp.len",
                       where=f"ip.src == {rig.host.ipv4} && tcp.len > 0")
    lengths = dict(sorted((int(sequence), int(length)) for sequence, length in segments))
    assert list(lengths.values())[1:] == [len(each) for each in fpdus]
