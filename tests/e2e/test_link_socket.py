"""The socket link: no privilege, a valid ICRC, and GSO only for peers that can take it."""

import socket

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.utils import rdpcap

from tests.harness.capture import capturing, inject
from tests.harness.lab import (NOBODY, lose_packets, result_rows, run_tool, serve, start_pair,
                               until_released, wait_for)
from tests.harness.roce_packets import frame
from tests.harness.stock_tools import rping


def until_both_use_gso(server, client):
    """Runs traffic until both ends send GSO bursts. The ACK timer is off (-u 0), since a
    retransmission would make a daemon stop trusting that its bursts arrive."""
    command = "ib_write_bw -x 1 -F -b -u 0 -t 1 -D 100"
    ends = server, client
    before = [end.counters()["gso_pkts"] for end in ends]
    programs = start_pair(server, client, command, f"{command} {server.ipv4}")
    programs[1].until(lambda: all(end.counters()["gso_pkts"] > count
                                  for end, count in zip(ends, before)), "GSO")
    for program in programs:
        program.stop()
    until_released(*ends)


@pytest.fixture(scope="module")
def network(shared_lab):
    """The switch segments GSO bursts on their way to the server, as a NIC's driver would."""
    switch, *hosts = shared_lab.bridged_hosts("socket")
    switch.run("ethtool", "-K", "port2", "tx", "off")
    return switch, *serve(hosts)


def test_unprivileged_daemons_choose_the_socket_link_and_pass_traffic(lab):
    client, server = hosts = lab.cabled_hosts(links=("auto", "auto"))
    for host in hosts:
        host.runtime_dir.mkdir()
        host.run("chown", "65534", host.runtime_dir)
        host.prefix = NOBODY
        host.start_daemon()
        assert host.device()["link"] == "socket"
    until_both_use_gso(server, client)
    rping(server, client)
    assert result_rows(run_tool(server, client, "ib_write_bw -x 2 -F -n 100"))


def test_scapy_computes_the_same_icrc_for_each_segment_of_a_burst(network):
    switch, client, server = network
    path = switch.lab.dir / "bursts.pcap"
    until_both_use_gso(server, client)
    with capturing(switch, path, "port2", f"src {client.ipv4} and udp port 4791"):
        run_tool(server, client, "ib_send_bw -x 1 -F -u 0 -s 60000 -n 5")
    packets = rdpcap(str(path))
    assert max(packet[IP].id for packet in packets) > 20
    for packet in packets:
        sent = bytes(packet)
        packet[BTH].icrc = None
        assert bytes(packet) == sent


@pytest.mark.parametrize("counter, fields, damage", [
    ("drop_unknown_qp", {"ip": {"id": 0xbeef}}, bytes),
    ("drop_bad_icrc", {"ip": {"id": 0xbeef}}, lambda sent: sent[:-5] + b"\1" + sent[-4:]),
    ("drop_bad_opcode", {"opcode": 0x1f}, bytes),
])
def test_a_bad_packet_is_dropped_and_counted(network, counter, fields, damage):
    switch, client, server = network
    before = server.counters()[counter]
    inject(switch, "port2", damage(frame(client, server, payload=bytes(8), **fields)))
    wait_for(lambda: server.counters()[counter] == before + 1, counter)


@pytest.mark.parametrize("size, counter", [(0, "drop_truncated"), (60000, "drop_bad_length")])
def test_a_datagram_of_an_impossible_size_is_counted(network, size, counter):
    _, client, server = network
    before = server.counters()[counter]
    with client.entered(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        packet = bytes(IP() / UDP() / BTH(opcode=4))[28:] + bytes(size)
        udp.sendto(packet[:size], (server.ipv4, 4791))
    wait_for(lambda: server.counters()[counter] == before + 1, counter)


def test_a_peer_that_cannot_take_bursts_gets_none(lab):
    client, server = serve(lab.cabled_hosts(links=("socket", "af_packet")))
    rping(server, client)
    assert server.counters()["drop_uncut_probe"] > 0
    assert client.counters()["gso_pkts"] == 0
    assert [server.counters()[name] for name in ("drop_truncated", "drop_bad_icrc")] == [0, 0]


def test_bursts_stop_when_the_peer_can_no_longer_take_them(lab):
    client, server = serve(lab.cabled_hosts(links=("socket", "socket")))
    until_both_use_gso(server, client)
    server.stop_daemon()
    server.link = "af_packet"
    server.start_daemon()
    assert "iters in" in run_tool(server, client, "ibv_rc_pingpong -g 1 -c -s 60000 -n 5")
    assert server.counters()["drop_truncated"] > 0
    bursts = client.counters()["gso_pkts"]
    rping(server, client)
    assert client.counters()["gso_pkts"] == bursts


def test_a_peer_that_loses_packets_does_not_stop_the_bursts_to_another(lab):
    switch, client, healthy = lab.bridged_hosts("socket")
    lossy = lab.host_on(switch, 3, link="socket")
    serve([client, healthy, lossy], "--roce-bulk-leg=off")
    until_both_use_gso(healthy, client)
    lose_packets(switch, 100, f"ip daddr {lossy.ipv4} udp dport 4791")
    command = "ib_read_bw -x 1 -F -u 8 -s 4096 -n 200"
    for end in start_pair(client, lossy, command, f"{command} {client.ipv4}"):
        end.finish(None)
    assert client.counters()["duplicate_request"] > 0
    # The healthy peer can answer no new probe, so only the old proof can allow bursts.
    lose_packets(switch, 100, f"ip saddr {healthy.ipv4} udp dport 4791 @th,64,8 0x64")
    bursts = client.counters()["gso_pkts"]
    run_tool(healthy, client, "ib_write_bw -x 1 -F -u 0 -n 10")
    assert client.counters()["gso_pkts"] > bursts + 500


def test_a_second_daemon_is_refused_the_port(network):
    host = network[1]
    elsewhere = {"VERBSD_RUNTIME_DIR": str(host.lab.dir / "second")}
    assert "UDP port 4791" in host.run(*host.daemon_command("--workers", "2"), env=elsewhere,
                                       status=1)
