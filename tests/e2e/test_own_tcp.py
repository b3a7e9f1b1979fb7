"""iWARP over the daemon's own TCP, on the dpdk link: over memif, and against the kernel's TCP."""

import contextlib
import re
import socket
import struct

import pytest

from tests.harness import scripted_rnic as rnic
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import (FAMILIES, MEMORY_SETUPS, Lab, lose_packets, result_rows, run_tool,
                               serve, serve_with_setup, wait_for)
from tests.harness.stock_tools import rping

RPING_PORT = 7174


@contextlib.contextmanager
def first_worker_taken(host):
    """Occupies worker 0, so that the next context goes to worker 1 and its connection must move."""
    wait_for(lambda: not host.resources(), "the last program to go")
    holder = host.start_rdma("ibv_asyncwatch")
    holder.until(host.resources, "opening the device")
    yield
    holder.stop()


@pytest.fixture(scope="module", params=MEMORY_SETUPS)
def memif(installed, request):
    """The server, then the client."""
    with Lab(installed) as lab:
        for hosts in serve_with_setup(lab.memif_hosts(mtu=4200), request.param):
            server, client = ends = [OnIwarp(host) for host in hosts]
            with first_worker_taken(server), first_worker_taken(client):
                yield ends


@pytest.mark.parametrize("command", ["write_bw -b -q 4", "read_bw", "send_lat"])
def test_perftest_over_memif(memif, command):
    before = [end.counters() for end in memif]
    assert len(result_rows(run_tool(*memif, f"ib_{command} -R -F -n 200"))) == 1
    for end, earlier in zip(memif, before):
        assert end.counters()["tcp_in_segs"] > earlier["tcp_in_segs"]
        assert end.counters()["drop_tcp_checksum"] == 0
        assert re.search(r"TcpOutSegs +0 ", end.run("nstat", "-asz")), "the kernel took part"


def test_ipv6_over_memif(memif):
    before = memif[0].counters()["tcp_passive_opens"]
    rping(*memif, memif[0].ipv6)
    assert memif[0].counters()["tcp_passive_opens"] == before + 1


@pytest.fixture(scope="module")
def network(shared_lab):
    """The switch, a host with our TCP and two workers, and one with the kernel's."""
    switch = shared_lab.switch()
    ours, kernel = shared_lab.host_on(switch, 1, link="dpdk"), shared_lab.host_on(switch, 2)
    kernel.run("ethtool", "-K", kernel.netdev, "tx", "off")
    ours.start_daemon("--workers", "2")
    serve([kernel])
    with first_worker_taken(OnIwarp(ours)):
        yield switch, OnIwarp(ours), OnIwarp(kernel)
    ours.stop_daemon()


@contextlib.contextmanager
def listening(host, address):
    program = host.start_rdma("rping", "-s", "-P", "-a", address)
    program.until(lambda: host.resources().get("cm_listeners"), "listening")
    yield
    program.stop()
    wait_for(lambda: not host.is_listening(), "the listener to go")


@pytest.mark.parametrize("family", FAMILIES)
def test_against_the_kernels_tcp_with_loss(network, family):
    switch, ours, kernel = network
    before = ours.counters()
    lost = lose_packets(switch, 2, "meta l4proto tcp")
    rping(ours, kernel, getattr(ours, family), count=10)
    rping(kernel, ours, getattr(kernel, family), count=10)
    assert lost() > 0
    lose_packets(switch, 0, "meta l4proto tcp")
    for name in ("tcp_active_opens", "tcp_passive_opens", "tcp_fast_recoveries",
                 "tcp_out_of_order"):
        assert ours.counters()[name] > before[name], name


def test_each_segment_holds_whole_fpdus(network):
    _, ours, kernel = network
    with kernel.entered():
        capture = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800))
    with capture:
        capture.setsockopt(socket.SOL_SOCKET, 33, 1 << 24)  # SO_RCVBUFFORCE
        capture.setblocking(False)
        rping(ours, kernel, count=2)
        checked = 0
        with contextlib.suppress(BlockingIOError):
            while ip := capture.recv(65536):
                if ip[9] != socket.IPPROTO_TCP:
                    continue
                text = ip[20 + (ip[32] >> 4) * 4:struct.unpack_from("!H", ip, 2)[0]]
                while text and not text.startswith(rnic.REPLY):
                    whole = rnic.fpdu(text[2:2 + struct.unpack_from("!H", text)[0]])
                    assert text.startswith(whole)
                    text, checked = text[len(whole):], checked + 1
    assert checked > 2 * 60000 / 1460


def test_other_tcp_still_reaches_the_kernel(network):
    _, ours, kernel = network
    with contextlib.ExitStack() as sockets:
        def connect(port):
            with ours.entered():
                server = socket.create_server((ours.ipv4, port))
            with server, kernel.entered():
                far = sockets.enter_context(socket.create_connection((ours.ipv4, port), 30))
                return far, sockets.enter_context(server.accept()[0])

        from_before = connect(RPING_PORT)
        with listening(ours, "::"):
            for far, near in (from_before, connect(8080)):
                near.settimeout(30)
                far.sendall(b"hello")
                assert near.recv(5) == b"hello"
            before = ours.counters()["tcp_passive_opens"]
            kernel.start_rdma("rping", "-c", "-a", ours.ipv4, "-C", "1").finish()
            assert ours.counters()["tcp_passive_opens"] == before + 1


def test_a_closed_port_refuses_each_way(network):
    _, ours, kernel = network
    for client, server in ((ours, kernel), (kernel, ours)):
        output = client.start_rdma("rping", "-c", "-a", server.ipv4, "-p", "9").finish(None)
        assert "RDMA_CM_EVENT_REJECTED" in output


def test_a_peer_can_reuse_its_port_after_a_connection_has_changed_workers(network):
    _, ours, kernel = network
    with listening(ours, ours.ipv4):
        for _ in range(3):
            with kernel.entered(), socket.socket() as tcp:
                tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                tcp.bind((kernel.ipv4, 5555))
                tcp.connect((ours.ipv4, RPING_PORT))
                stream = rnic.Stream(tcp)
                stream.send(rnic.frame(rnic.REQUEST))
                assert not stream.read_frame()[0] & rnic.REJECT
                assert {cq["worker"] for cq in ours.report("res")["cq"]} == {1}
                # A Terminate makes the daemon close first, so its end enters TIME-WAIT.
                stream.send(rnic.fpdu(rnic.tagged(rnic.WRITE, 0, 0)))
                assert stream.read_ulpdu()[1] & 0xf == rnic.TERMINATE and stream.has_ended()
                stream.close()
            wait_for(lambda: not kernel.run("ss", "-Htan", "sport = :5555"),
                     "the kernel's end to close")


def test_keep_alives_find_a_peer_that_has_gone(lab):
    switch = lab.switch()
    ours, other = lab.host_on(switch, 1, link="dpdk"), lab.host_on(switch, 2)
    ours.start_daemon("--iwarp-timeout-ms", "3000")
    with listening(OnIwarp(ours), ours.ipv4), other.entered(), socket.socket() as tcp:
        tcp.connect((ours.ipv4, RPING_PORT))
        with contextlib.closing(rnic.Stream(tcp)) as stream:
            stream.send(rnic.frame(rnic.REQUEST))
            stream.read_frame()
            switch.ip("link set port2 nomaster")
            ours.daemon.until_it_says("the peer does not answer")
    assert OnIwarp(ours).counters()["tcp_keep_alives"] >= 2


def test_a_nic_with_checksum_offload(lab):
    """DPDK's net_tap driver offers that offload. A bridge joins its netdev to the peer's veth."""
    ours, kernel = lab.cabled_hosts(links=("dpdk", None))
    ours.run("nft", "flush ruleset")
    ours.run("sysctl", "net.ipv4.conf.all.arp_ignore=1")
    ours.dpdk_port = "net_tap0,iface=summing"
    serve([ours, kernel])
    assert "TCP checksum offload" in ours.daemon.output
    ours.ip("link add bridge0 up type bridge")
    ours.ip("link set summing address 02:00:00:00:00:99 master bridge0")
    ours.ip(f"link set nic-{ours.netdev} master bridge0")
    rping(OnIwarp(ours), OnIwarp(kernel))
    assert OnIwarp(ours).counters()["tcp_in_segs"] > 200
