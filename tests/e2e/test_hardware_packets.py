"""The fields in which RDMA hardware's packets differ from those that Linux's rxe sends."""

import pytest
from scapy.contrib.roce import cnp
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import rdpcap

from tests.harness.capture import capturing, inject
from tests.harness.lab import serve, start_pair, wait_for
from tests.harness.stock_tools import pingpong


@pytest.mark.parametrize("link", ["socket", "af_packet"])
def test_congestion_notifications_as_a_connectx_4_lx_sends_them(lab, link):
    """The fields are those of a captured CNP in scapy's own tests."""
    peer, ours = serve(lab.cabled_hosts(links=("socket", link)))
    program = "ibv_rc_pingpong -g 1 -e -n 100000000"
    start_pair(ours, peer, program, f"{program} {ours.ipv4}")
    wait_for(lambda: ours.counters()["rdma_recvs"], "traffic")
    (qp,) = ours.report("res")["qp"]
    inject(peer, peer.netdev, bytes(
        Ether(src=peer.mac, dst=ours.mac)
        / IP(src=peer.ipv4, dst=ours.ipv4, tos=0xc2, id=0x718c, flags="DF")
        / UDP(sport=0, dport=4791, chksum=0) / cnp(qp["lqpn"])))
    wait_for(lambda: ours.counters()["rp_cnp_handled"] == 1, "the CNP")


def test_the_socket_link_sends_from_a_roce_source_port(lab):
    client, server = hosts = lab.cabled_hosts(links=("socket", "socket"))
    client.run("sysctl", "net.ipv4.ip_local_port_range=32768 40000")
    serve(hosts)
    path = lab.dir / "ports.pcap"
    with capturing(server, path, server.netdev, f"src {client.ipv4} and udp dst port 4791"):
        pingpong(server, client, "-e")
    packets = rdpcap(str(path))
    assert packets and all(packet[UDP].sport >= 0xc000 for packet in packets)
