"""Partitions, peers that restart, addresses that are removed, and floods beside live traffic.
test_network.py has links that flap or are deleted."""

import contextlib
import random
import socket
import struct

import pytest

from tests.harness.capture import inject
from tests.harness.checked_traffic import CONNECTION_LOST, TRANSPORTS, Connection, bystanders
from tests.harness.daemon_tools import send_datagrams, verbsctl
from tests.harness.lab import SHARED_LINKS, serve, until_released, wait_for
from tests.harness.raw_client import PS_TCP, RawClient
from tests.harness.roce_packets import frame, gsi

SHORT_TIMEOUT = "--iwarp-timeout-ms=4000"


@pytest.fixture
def network(lab):
    switch, *hosts = lab.bridged_hosts()
    yield switch, *serve(hosts, SHORT_TIMEOUT)
    for transport in TRANSPORTS:
        Connection(*hosts, transport, 20).finish()
    until_released(*hosts)
    for host in hosts:
        host.stop_daemon()


@contextlib.contextmanager
def partitioned(switch):
    """Unlike an injected partition, this one leaves it to the kernel's TCP to give up."""
    switch.run("nft", "add table bridge cut; add chain bridge cut forward "
               "{ type filter hook forward priority 0; policy drop; counter; }")
    yield
    wait_for(lambda: "packets 0 " not in switch.run("nft", "list", "ruleset"), "a lost packet")
    switch.run("nft", "delete table bridge cut")


def floods(client, server, address=None):
    return [Connection(client, server, transport, address=address).under_way()
            for transport in TRANSPORTS]


def until_lost(connections):
    for connection in connections:
        connection.caller.finish(CONNECTION_LOST)
        connection.kill()


def test_connections_outlive_a_short_partition(network):
    _, client, server = network
    with bystanders(client, server):
        verbsctl(client, "fault", "add", "partition,for=700ms")
        wait_for(lambda: client.report("fault list")[0]["state"] == "over", "the partition to end")
    assert client.report("fault list")[0]["hits"] > 0


def test_a_long_partition_ends_the_connections_across_it_and_no_others(network):
    switch, client, server = network
    across = floods(client, server)
    with bystanders(client, client), partitioned(switch):
        until_lost(across)


def test_a_peer_that_restarts(network):
    _, client, server = network
    before = floods(client, server)
    server.daemon.kill()
    server.start_daemon(SHORT_TIMEOUT)
    with bystanders(client, server):
        for connection in before:
            connection.server.finish(CONNECTION_LOST)
        until_lost(before)


def test_removing_an_address_ends_only_its_own_connections(network):
    _, client, server = network
    over_ipv4 = floods(client, server)
    with bystanders(client, server, server.ipv6):
        client.ip(f"addr del {client.ipv4}/24 dev {client.netdev}")
        until_lost(over_ipv4)
        client.ip(f"addr add {client.ipv4}/24 dev {client.netdev}")


@pytest.mark.parametrize("link", SHARED_LINKS)
def test_packets_for_hosts_that_are_gone_hold_up_no_others(lab, link):
    client, server = serve(lab.cabled_hosts(links=(link, link)))
    gone = [f"192.0.2.{n}" for n in range(100, 200)]
    for address in gone:
        client.ip(f"neigh add {address} lladdr 2:0:0:0:0:1 dev {client.netdev}")
    with bystanders(client, server):
        send_datagrams(client, 1, *(f"::ffff:{address}" for address in gone), count=300, forget=1)
    assert client.counters()["drop_tx_failed"] == client.counters()["drop_no_buffer"] == 0


def connection_request(client, server, port):
    """Returns a function that builds a CM REQ frame, with its argument as the ID and QP number."""
    ends = b"".join(bytes(12) + socket.inet_aton(host.ipv4) for host in (client, server))
    req = bytearray(232)
    struct.pack_into(">Q", req, 8, PS_TCP << 16 | port)
    req[50] = 3 << 4  # An MTU of 1024.
    req[140:176] = struct.pack(">BBH", 0, 4 << 4, 1) + ends

    def numbered(number):
        struct.pack_into(">I", req, 0, number)
        struct.pack_into(">I", req, 32, number << 8)
        mad = struct.pack(">BBBB4xQH6x", 1, 7, 2, 3, number, 0x10) + req
        fields = gsi(0x80010000, 0)
        return frame(client, server, **fields | {"payload": fields["payload"] + mad})
    return numbered


def test_a_burst_of_connection_requests(network):
    _, client, server = network
    with bystanders(client, server), RawClient(server) as raw, contextlib.ExitStack() as sockets:
        raw.listen(7002, backlog=100)
        # The requests to port 7003 find no listener.
        frames = [connection_request(client, server, port)(number)
                  for port in (7002, 7003) for number in range(port << 8, (port << 8) + 130)]
        idle = server.resources()["cm_ids"]
        inject(client, client.netdev, *frames * 40)
        wait_for(lambda: server.resources()["cm_ids"] == idle + 100, "the backlog to fill")
        with client.entered():
            for _ in range(500):
                silent = sockets.enter_context(socket.socket())
                silent.setblocking(False)
                silent.connect_ex((server.ipv4, 7002))
        for transport in TRANSPORTS:
            Connection(client, server, transport, 20).finish()


def test_random_packets_do_not_disturb_live_traffic(network):
    _, client, server = network
    rng = random.Random(1)
    with bystanders(client, server), RawClient(server) as raw, client.entered():
        raw.listen(7004)
        frames = [frame(client, server, opcode=opcode, dqpn=rng.choice([1, rng.getrandbits(24)]),
                        payload=rng.randbytes(4 * rng.randrange(80))) for opcode in range(256)]
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            for _ in range(100):
                inject(client, client.netdev, *frames)
                for _ in range(200):
                    udp.sendto(rng.randbytes(rng.randrange(3000)), (server.ipv4, 4791))
                with socket.create_connection((server.ipv4, 7004)) as tcp:
                    tcp.send(b"MPA ID Req Frame"[:rng.randrange(40)] + rng.randbytes(600))
    counters = server.counters()
    assert counters["drop_unknown_qp"] and counters["drop_bad_opcode"]
