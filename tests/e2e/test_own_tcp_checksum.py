"""The daemon's own TCP, on a DPDK port whose driver does not verify checksums."""

from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether

from tests.harness.capture import inject
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import serve
from tests.harness.raw_client import RawClient

PORT = 7000


def test_a_damaged_segment_is_dropped_and_the_same_one_whole_is_taken(lab):
    ours, peer = lab.cabled_hosts(links=("dpdk", "socket"))
    serve([ours])
    # No host has this source address, so no kernel resets the connection.
    syn = bytes(Ether(src=peer.mac, dst=ours.mac) / IP(src="192.0.2.77", dst=ours.ipv4)
                / TCP(sport=5555, dport=PORT, flags="S"))
    damaged = syn[:-1] + bytes([syn[-1] ^ 1])
    device = OnIwarp(ours)
    with RawClient(ours) as listener:
        listener.listen(PORT)
        inject(peer, peer.netdev, damaged)
        device.until_counted("drop_tcp_checksum", 1)
        assert device.counters()["tcp_passive_opens"] == 0
        inject(peer, peer.netdev, syn)
        device.until_counted("tcp_passive_opens", 1)
