"""What is on the wire, as read and written by tshark and scapy."""

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import ICMP, IP
from scapy.utils import rdpcap

from tests.harness.capture import capturing, inject, values_of
from tests.harness.lab import run_pair, run_tool, serve, wait_for
from tests.harness.roce_packets import frame, gsi


@pytest.fixture(scope="module")
def network(shared_lab):
    switch, *hosts = shared_lab.bridged_hosts("af_packet")
    return switch, *serve(hosts, "--roce-bulk-leg=off")


@pytest.fixture(scope="module")
def capture(network):
    switch, client, server = network
    path = switch.lab.dir / "traffic.pcap"
    with capturing(switch, path):
        for command in ("ibv_rc_pingpong -g 1 -s 3001 -n 2", "ibv_rc_pingpong -g 2 -s 1 -n 2",
                        "ibv_uc_pingpong -g 1 -s 3001 -n 2", "ibv_ud_pingpong -g 1 -s 257 -n 2",
                        "ib_atomic_lat -x 1 -F -n 5", "ib_atomic_lat -x 1 -F -n 5 -A CMP_AND_SWAP"):
            run_tool(server, client, command)
        run_pair(server, client, "udaddy -C 1", f"udaddy -C 1 -s {server.ipv4}")
        for size in (100, 3001):
            common = f"-a {server.ipv4} -C 1 -S {size}"
            run_pair(server, client, f"rping -s {common}", f"rping -c {common}")
        client.start_rdma("rping", "-c", "-a", server.ipv4).finish(None)
    return path


def test_tshark_dissects_all_that_we_send(capture):
    assert values_of(capture, "not infiniband or _ws.malformed or ip.checksum.status != 1") == []
    opcodes = {int(opcode) for opcode in values_of(capture, "infiniband", "infiniband.bth.opcode")}
    assert opcodes >= {0, 1, 2, 4, 6, 7, 8, 10, *range(12, 21), 32, 33, 34, 100, 101}
    messages = values_of(capture, "infiniband.mad", "infiniband.mad.attributeid")
    assert {int(message, 16) for message in messages} >= set(range(0x12, 0x19)) | {0x10}
    assert set(values_of(capture, "infiniband.cm.req", "infiniband.cm.req.serviceid.dport")) \
        == {f"0x{7174:04x}"}


def test_scapy_computes_the_same_icrc(capture):
    packets = [packet for packet in rdpcap(str(capture)) if IP in packet]
    assert len(packets) > 80
    for packet in packets:
        assert ICMP not in packet, "the kernel must not answer 'port unreachable'"
        sent = bytes(packet)
        packet[BTH].icrc = None
        assert bytes(packet) == sent


@pytest.mark.parametrize("counter, fields, damage", [
    ("drop_unknown_qp", {}, bytes),
    ("drop_unknown_qp", {"vlan": 0}, bytes),
    ("drop_bad_icrc", {}, lambda sent: sent[:-1] + bytes([sent[-1] ^ 1])),
    ("drop_truncated", {}, lambda sent: sent[:-3]),
    ("drop_truncated", {"opcode": 10}, bytes),
    ("drop_bad_ip_header", {"ip": {"chksum": 1}}, bytes),
    ("drop_bad_ip_header", {"ip": {"src": "239.1.1.1"}}, bytes),
    ("drop_foreign_address", {"ip": {"dst": "192.0.2.99"}}, bytes),
    ("drop_wrong_peer", {"ip": {"src": "192.0.2.2"}}, bytes),
    ("drop_bad_version", {"version": 1}, bytes),
    ("drop_bad_opcode", {"opcode": 0x1f}, bytes),
    ("drop_bad_length", {"payload": b"odd"}, bytes),
    ("drop_bad_pkey", {"pkey": 0x8001}, bytes),
    ("drop_wrong_service", {"dqpn": 1}, bytes),
    ("drop_bad_qkey", gsi(1, 256), bytes),
    ("drop_bad_mad", gsi(0x80010000, 100), bytes),
    ("drop_bad_mad", gsi(0x80010000, 256), bytes),
])
def test_a_bad_packet_moves_its_own_counter(network, counter, fields, damage):
    switch, client, server = network
    # The frames are injected at the switch's port, since a bridge would drop the worst itself.
    before = server.counters()
    inject(switch, "port2", frame(client, server, vlan=5),
           damage(frame(client, server, **fields)))
    wait_for(lambda: server.counters()[counter] > before[counter], counter)
    moved = {name: value - before[name] for name, value in server.counters().items()
             if name.startswith("drop_") and value != before[name]}
    assert moved == {counter: 1}


def test_a_bad_multicast_counts_once_though_every_worker_sees_it(lab):
    client, server = lab.cabled_hosts(links=(None, "af_packet"))
    server.start_daemon("--workers=2")
    server.start_rdma("mckey", "-m", "239.1.1.1", "-b", server.ipv4)
    wait_for(lambda: "239.1.1.1" in server.ip("maddr"), "the group to be joined")
    assert server.counters()["drop_unknown_qp"] == 0
    inject(client, client.netdev, frame(client, server, ip={"dst": "239.1.1.1"}, **gsi(1, 0)))
    wait_for(lambda: server.counters()["drop_unknown_qp"], "the drop")
    assert server.counters()["drop_unknown_qp"] == 1


def test_the_daemon_carries_on_after_bad_packets(network):
    _, client, server = network
    good = frame(client, server, payload=bytes(32))
    inject(client, client.netdev,
           *(good[:at] + bytes([value]) + good[at + 1:]
             for at in range(38, len(good)) for value in (0x01, 0x80, 0xff)))
    assert "iters in" in run_tool(server, client, "ibv_rc_pingpong -g 1 -n 10")
