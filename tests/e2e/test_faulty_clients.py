"""Whatever one client does, the traffic of the others goes on intact."""

import contextlib
import errno
import mmap
import os
import random
import signal
import socket
import struct
import time
from pathlib import Path

import pytest

from tests.harness import gtest
from tests.harness.checked_traffic import CONNECTION_LOST, TRANSPORTS, Connection, bystanders
from tests.harness.daemon_tools import loopback_host
from tests.harness.lab import until_released, wait_for
from tests.harness.raw_client import (GET_EVENT, OPEN_CM, OPEN_DEVICE, UCMA, UVERBS, RawClient,
                                      request)

EXEC, UNMAP = signal.SIGUSR1, signal.SIGUSR2


@contextlib.contextmanager
def others_unaffected(hosts):
    until_released(*hosts)
    before = [host.descriptors() for host in hosts]
    with bystanders(*hosts):
        yield
    until_released(*hosts)
    wait_for(lambda: all(host.descriptors() <= count for host, count in zip(hosts, before)),
             "the descriptors to be closed")


def rings_of(program):
    """Maps each page in use of the ring file that the program shares with verbsd."""
    path = next(fd for fd in Path(f"/proc/{program.pid}/fd").iterdir()
                if "verbsd-rings" in os.readlink(fd))
    with path.open("r+b") as file:
        offset = 0
        with contextlib.suppress(OSError):  # After the last data, seeking fails.
            while True:
                offset = os.lseek(file.fileno(), offset, os.SEEK_DATA)
                yield mmap.mmap(file.fileno(), mmap.PAGESIZE, offset=offset)
                offset += mmap.PAGESIZE


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_client_writes_garbage_to_its_rings(hosts, transport):
    rng = random.Random(1)
    with others_unaffected(hosts):
        for end in ["caller", "server"] * 2:
            connection = Connection(*hosts, transport, 10**9).under_way()
            rings = list(rings_of(getattr(connection, end)))
            for _ in range(3000):
                ring = rng.choice(rings)
                at = 4 * rng.randrange(min(len(ring), rng.choice([256, 4096])) // 4)
                value = rng.choice([0, 1, 2, 7, 0xffffffff, rng.getrandbits(32)])
                struct.pack_into("I", ring, at, value)
            connection.kill()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fault", [signal.SIGKILL, EXEC, UNMAP], ids=["kill", "exec", "unmap"])
def test_a_client_fails_during_a_transfer_and_its_peer_is_told(hosts, transport, fault):
    with others_unaffected(hosts):
        connection = Connection(*hosts, transport).under_way()
        connection.server.popen.send_signal(fault)
        if fault == UNMAP and hosts[0].share_pages:
            # The daemon keeps the pages, as hardware would, so the transfer goes on.
            wait_for(lambda: "verbsd-pages" not in Path(
                f"/proc/{connection.server.pid}/maps").read_text(), "them to be unmapped")
            assert connection.caller.running
            connection.server.popen.kill()
        connection.caller.finish(CONNECTION_LOST)
        connection.kill()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_client_stops_dies_execs_or_unmaps_at_any_moment(hosts, transport):
    rng = random.Random(2)
    connections = []
    with contextlib.ExitStack() as stopped:
        with bystanders(*hosts):
            for fault in [signal.SIGSTOP, signal.SIGKILL, EXEC, UNMAP] * 6:
                connection = Connection(*hosts, transport, rng.choice([None, 10**9]))
                stopped.callback(connection.kill)
                time.sleep(rng.random() * 0.04)
                victim = rng.choice([connection.caller, connection.server])
                victim.popen.send_signal(fault)
                connections.append(connection)
                if len(connections) > 2:
                    connections.pop(0).kill()
    until_released(*hosts)


def test_a_client_never_reads_its_events(hosts):
    client, server = hosts
    with others_unaffected(hosts), RawClient(server) as unread, contextlib.ExitStack() as cleanup:
        unread.listen(7001, backlog=1024)
        callers = client.start_rdma("ucmatose", "-s", server.ipv4, "-p", "7001", "-c", "200")
        cleanup.callback(callers.stop)
        callers.until(lambda: server.resources()["cm_ids"] > 200, "the requests")
        lost = server.counters()["lost_events"]
        gtest.check(server.start_rdma(
            *gtest.command("api-tests", "Staged.AnEventForAChannelThatWasClosed")).finish())
        assert server.counters()["lost_events"] > lost


def test_one_id_cannot_pile_up_events(hosts):
    with RawClient(hosts[1]) as raw:
        assert raw.call(OPEN_CM) == 0
        cm_id = raw.new_id()
        assert [raw.resolve(cm_id, "203.0.113.1") for _ in range(2)] == [0, errno.EINVAL]
        assert raw.ucma(GET_EVENT, bytes(16)) == 0
        assert raw.resolve(cm_id, "203.0.113.1") == 0


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_client_destroys_an_id_while_another_thread_gets_its_event(hosts, has_begun):
    """Newer rping destroys its id and then joins its event thread, which must not stay blocked."""
    with RawClient(hosts[1]) as raw:
        raw.socket.send(request(OPEN_CM))
        with open(socket.recv_fds(raw.socket, 4096, 1)[1][0], "rb", buffering=0) as signals:
            cm_id = raw.new_id()
            assert raw.resolve(cm_id, "203.0.113.1") == 0
            if has_begun:
                assert signals.read(8)
            assert raw.destroy_id(cm_id) == 0
            assert raw.response == struct.pack("I", has_begun), "events to be acknowledged"
            assert raw.ucma(GET_EVENT, bytes(16)) == (0 if has_begun else errno.EAGAIN)
            assert raw.ucma(GET_EVENT, bytes(16)) == errno.EAGAIN


def test_a_client_never_reads_its_replies(hosts):
    with others_unaffected(hosts), RawClient(hosts[1]) as raw:
        assert raw.open_device() == 0
        with pytest.raises(ConnectionError):
            for _ in range(100_000):
                raw.socket.send(request(UVERBS))


def test_commands_that_are_truncated_too_long_or_carry_surplus_descriptors(hosts):
    rng = random.Random(3)
    with others_unaffected(hosts), RawClient(hosts[1]) as device, RawClient(hosts[1]) as channel:
        assert device.open_device() == 0 and channel.call(OPEN_CM) == 0
        for raw, call, codes in ((device, UVERBS, 41), (channel, UCMA, 23)):
            for code in range(codes):
                for size in (0, 4, 12, 28, 100, 2040):
                    body = struct.pack("IHH", code, 2 + size // 4, 0) + bytes(size)
                    assert raw.call(call, body, fds=[0] * rng.randrange(4)) != errno.ECONNRESET
            assert raw.send(b"short") == errno.EBADMSG
            assert raw.call(call, bytes(2049)) == errno.EBADMSG
            assert raw.call(call, bytes(8), fds=[0] * 253) == errno.EBADMSG


@contextlib.contextmanager
def lingering_descriptor_sent(host, raw, surplus=0):
    """Sends the daemon a socket whose close blocks until the context ends."""
    with host.entered(), socket.create_server(("127.0.0.1", 0)) as unread:
        with socket.create_connection(unread.getsockname()) as lingering:
            lingering.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while lingering.send(bytes(65536)):
                    continue
            lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
            # The daemon is stopped until this copy is closed, so that its own close is the last.
            os.kill(host.daemon.pid, signal.SIGSTOP)
            socket.send_fds(raw.socket, [request(OPEN_DEVICE)],
                            [0] * surplus + [lingering.fileno()])
        os.kill(host.daemon.pid, signal.SIGCONT)
        yield


@pytest.mark.parametrize("surplus", [0, 5], ids=["received", "dropped-by-the-kernel"])
def test_a_client_sends_a_descriptor_whose_close_would_block(hosts, surplus):
    host = hosts[1]
    with others_unaffected(hosts), RawClient(host) as raw:
        with lingering_descriptor_sent(host, raw, surplus), RawClient(host) as other:
            assert other.open_device() == 0
        assert raw.socket.recv(4096)
        assert raw.open_device() == 0


def test_a_client_that_leaves_such_a_descriptor_behind_keeps_only_its_connection(lab):
    host = loopback_host(lab)

    def connections():
        return host.report("status")["limits"]["clients"]["used"]

    with RawClient(host, uid=65534) as raw:
        assert raw.open_device() == 0
        with lingering_descriptor_sent(host, raw):
            raw.socket.close()
            until_released(host)
            assert connections() == 1
    wait_for(lambda: connections() == 0, "the daemon to release the connection")
