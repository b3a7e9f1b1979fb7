"""The iWARP port mapper's two ends, each against a script."""

import contextlib
import select
import re
import socket

import pytest

from tests.harness import gtest
from tests.harness import port_mapper as mapper
from tests.harness import scripted_rnic as rnic
from tests.harness.iwarp import PORT, OnIwarp
from tests.harness.lab import FAMILIES, start_server, wait_for

MAPPED_PORT = 40001


@pytest.fixture(scope="module")
def ends(shared_lab):
    """A host with a daemon, and one with none."""
    ours, outside = shared_lab.cabled_hosts()
    ours.start_daemon()
    return OnIwarp(ours), outside


@pytest.fixture
def new_address(ends, numbers=iter(range(100, 200))):
    """Gives the outside host an address of which the daemon remembers nothing."""
    def add(family="ipv4"):
        number = next(numbers)
        address, length = (f"192.0.2.{number}", 24) if family == "ipv4" else (f"fd00::{number}", 64)
        ends[1].ip(f"addr add {address}/{length} dev {ends[1].netdev}")
        return address
    return add


def call(ours, address):
    return ours.start_rdma(gtest.program("cm-peer"), "send", address)


@contextlib.contextmanager
def listening(host, address, port):
    """Yields a function that serves one `call` to its end."""
    def serve(caller):
        with contextlib.closing(rnic.establish(rnic.Stream(listener.accept()[0]))) as stream:
            assert stream.read_ulpdu() == rnic.untagged(rnic.SEND, bytes(64))
        assert caller.finish() == "ended: send=0\n"

    with host.entered():
        listener = socket.create_server((address, port), family=mapper.family_of(address))
    listener.settimeout(30)
    with listener:
        yield serve


def redirect(udp, address, lose=0):
    """Answers a request with MAPPED_PORT, after a false answer, and waits for the Ack."""
    for _ in range(lose + 1):
        datagram, sender = udp.recvfrom(100)
    request = mapper.unpack(datagram)
    assert (request.kind, request.accepting) == (mapper.REQUEST, (address, PORT))
    accept = request._replace(kind=mapper.ACCEPT, accepting=(address, MAPPED_PORT))
    forged = accept._replace(handle=accept.handle ^ 1 << 40, accepting=(address, 9))
    for answer in (mapper.pack(forged), b"junk", mapper.pack(accept, filler=b"\xee")):
        udp.sendto(answer, sender)
    while (message := mapper.unpack(udp.recv(100))).kind == mapper.REQUEST:
        pass
    assert message == accept._replace(kind=mapper.ACK)


def holds_the_port(host):
    return f":{mapper.PORT} " in host.run("ss", "-Hlun")


@pytest.mark.parametrize("family, lose", [("ipv4", 0), ("ipv6", 0), ("ipv4", 1)])
def test_a_connection_goes_to_the_port_that_the_mapper_names(ends, new_address, family, lose):
    (ours, outside), address = ends, new_address(family)
    before = ours.counters()["port_mapper_redirects"]
    with mapper.open_socket(outside, address, mapper.PORT) as udp, \
            listening(outside, address, MAPPED_PORT) as serve:
        caller = call(ours, address)
        redirect(udp, address, lose)
        serve(caller)
    assert ours.counters()["port_mapper_redirects"] == before + 1


def test_a_host_that_ignores_the_mapper_is_asked_again_only_after_a_failure(ends, new_address):
    (ours, outside), address = ends, new_address()
    with mapper.open_socket(outside, address, mapper.PORT) as udp:
        with listening(outside, address, PORT) as serve:
            serve(call(ours, address))
            assert mapper.unpack(udp.recv(100)).kind == mapper.REQUEST
    with mapper.open_socket(outside, address, mapper.PORT) as udp:
        with listening(outside, address, PORT) as serve:
            serve(call(ours, address))
        assert not select.select([udp], [], [], 0)[0]
        with listening(outside, address, MAPPED_PORT) as serve:
            caller = call(ours, address)
            redirect(udp, address)
            serve(caller)


def test_a_reject_leaves_the_port_as_it_was(ends, new_address):
    (ours, outside), address = ends, new_address()
    with mapper.open_socket(outside, address, mapper.PORT) as udp, \
            listening(outside, address, PORT) as serve:
        caller = call(ours, address)
        datagram, sender = udp.recvfrom(100)
        reject = mapper.unpack(datagram)._replace(kind=mapper.REJECT, accepting=(address, 9))
        udp.sendto(mapper.pack(reject), sender)
        serve(caller)


def test_a_refusal_is_reported_whether_the_mapper_is_absent_or_silent(ends, new_address):
    (ours, outside), absent, silent = ends, new_address(), new_address()
    with mapper.open_socket(outside, silent, mapper.PORT):
        for address in (absent, silent):
            assert call(ours, address).finish() == "refused: Connection refused\n"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_daemon_answers_while_it_has_a_listener(ends, family):
    ours, outside = ends
    near, far = getattr(outside, family), getattr(ours, family)
    assert not holds_the_port(ours)
    server = start_server(ours, gtest.program("cm-peer"), "serve", far)
    before = ours.counters()
    with mapper.open_socket(outside, near) as udp:
        good = mapper.Message(mapper.REQUEST, 1 << 63 | 5, (near, 1234), (far, PORT))
        whole = mapper.pack(good)
        malformed = [b"", whole[:47], whole + b"\0", b"\x05" + whole[1:], b"\x44" + whole[1:]]
        for unanswered in [*malformed, mapper.pack(good._replace(kind=mapper.ACK))]:
            udp.sendto(unanswered, (far, mapper.PORT))
        for wanted, size, kind in [
                ((far, PORT), 64, mapper.ACCEPT), ((far, PORT), 48, mapper.ACCEPT),
                ((far, 9), 64, mapper.REJECT), ((near, PORT), 64, mapper.REJECT)]:
            request = good._replace(accepting=wanted)
            udp.sendto(mapper.pack(request, filler=b"\xee")[:size], (far, mapper.PORT))
            assert mapper.unpack(udp.recv(100)) == request._replace(kind=kind)
    after = ours.counters()
    assert after["port_mapper_requests"] == before["port_mapper_requests"] + 4
    assert after["drop_bad_port_mapping"] == before["drop_bad_port_mapping"] + len(malformed)
    server.stop()
    wait_for(lambda: not holds_the_port(ours), "the port to be free")


def test_a_listener_does_without_the_port_if_another_mapper_has_it(ends):
    ours, outside = ends
    with mapper.open_socket(ours, "0.0.0.0", mapper.PORT):
        server = start_server(ours, gtest.program("cm-peer"), "serve-once", ours.ipv4)
        with outside.entered():
            stream = rnic.Stream(socket.create_connection((ours.ipv4, PORT)))
        stream.send(rnic.frame(rnic.REQUEST))
        assert not stream.read_frame()[0] & rnic.REJECT
        stream.close()
        server.finish()
    assert not re.search("mapper(?! cannot read)", ours.daemon.output)


def sent_udp(host):
    return [line for line in host.run("nstat", "-as").splitlines() if "OutDatagrams" in line]


def test_with_the_setting_off_nothing_is_asked_or_answered(lab):
    ours, outside = lab.cabled_hosts()
    ours.start_daemon("--iwarp-port-mapper", "off")
    start_server(OnIwarp(ours), gtest.program("cm-peer"), "serve", ours.ipv4)
    assert call(OnIwarp(ours), outside.ipv4).finish() == "refused: Connection refused\n"
    assert not holds_the_port(ours) and not sent_udp(ours)


def test_a_private_daemon_neither_asks_nor_answers(lab):
    host = lab.cabled_hosts()[0]
    ours = OnIwarp(host)
    server = ours.start_rdma(gtest.program("cm-peer"), "serve", host.ipv4)
    server.until(lambda: "LISTEN" in host.start(lab.verbsctl, "res").finish(None), "listening")
    assert ours.start_rdma(gtest.program("cm-peer"), "disconnect", host.ipv4).finish() == \
        "ended: receive=5\n"
    call(ours, "192.0.2.2").finish(None)
    assert host.run("ss", "-Hatun") == "" and not sent_udp(host)
