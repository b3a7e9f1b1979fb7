"""The daemon follows the kernel's links, addresses, routes and neighbours."""

import fcntl
import os
import select
import signal
import socket
import struct
import threading

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from tests.harness.daemon_tools import send_datagrams
from tests.harness.lab import FAMILIES, SHARED_LINKS, Host, serve, start_pair, wait_for
from tests.harness.stock_tools import pingpong, rping

ETH_P_ALL = 3
TUNSETIFF, IFF_TUN_NO_PI = 0x400454ca, 0x1001


def test_link_and_address_changes_are_events(own_hosts):
    client, server = own_hosts
    watching = server.start_rdma("stdbuf", "-oL", "ibv_asyncwatch")
    watching.until_it_says("async event FD")

    server.ip(f"addr add 192.0.2.20/24 dev {server.netdev}")
    watching.until_it_says("IBV_EVENT_GID_CHANGE")
    server.ip(f"addr del {server.ipv6}/64 dev {server.netdev}")
    wait_for(lambda: "2" not in server.device()["gids"], "the GID to go")
    assert "GID[  3]:\t\t::ffff:192.0.2.20" in server.start_rdma("ibv_devinfo", "-v").finish()

    server.ip(f"link set {server.netdev} down")
    watching.until_it_says("IBV_EVENT_PORT_ERR (10), port 1")
    assert "PORT_DOWN" in server.start_rdma("ibv_devinfo").finish()
    server.ip(f"link set {server.netdev} up")
    watching.until_it_says("IBV_EVENT_PORT_ACTIVE")
    assert server.counters()["link_downed"] == 1
    client.until_port_is("up")
    pingpong(server, client)


@pytest.mark.parametrize("links", [("af_packet", "af_xdp"), ("socket", "dpdk")], ids="-".join)
def test_a_connection_outlives_a_flap_at_either_end(lab, links):
    client, server = hosts = serve(lab.cabled_hosts(links=links))
    perftest = "ib_write_bw -x 1 -F -D 100 -u 18"
    _, sending = start_pair(server, client, perftest, f"{perftest} {server.ipv4}")

    def flows():
        before = server.counters()["rx_write_requests"]
        sending.until(lambda: server.counters()["rx_write_requests"] > before + 10, "WRITEs")

    for host in hosts:
        flows()
        host.ip(f"link set {host.netdev} down")
        host.until_port_is("down")
        host.ip(f"link set {host.netdev} up")
    flows()
    assert client.counters()["req_cqe_error"] == 0


def make_the_cable_again(a, b):
    a.ip(f"link del {a.netdev}")
    b.until_port_is("down")
    a.add_veth(a.netdev, b, b.netdev)
    for number, host in enumerate((a, b), 1):
        host.configure(host.netdev, number)
    for host in (a, b):
        host.until_port_is("up")


@pytest.mark.parametrize("links", [("af_packet", "af_xdp"), ("socket", "socket")], ids="-".join)
def test_an_interface_that_is_made_again_is_served_again(lab, links):
    client, server = serve(lab.cabled_hosts(links=links))
    make_the_cable_again(client, server)
    pingpong(server, client)


@pytest.mark.parametrize("link, family, group", [("socket", "ipv4", "239.1.2.3"),
                                                 ("af_packet", "ipv6", "ff0e::123")])
def test_a_multicast_group_outlives_its_interface(lab, link, family, group):
    sender, member = serve(lab.cabled_hosts(links=(link, link)))
    receiving = member.start_rdma("stdbuf", "-oL", "mckey", "-m", group,
                                  "-b", getattr(member, family))
    receiving.until_it_says("joined")
    make_the_cable_again(sender, member)
    assert group in member.ip("maddr")
    gid = f"::ffff:{group}" if family == "ipv4" else group
    send_datagrams(sender, 1 + FAMILIES.index(family), gid, qp=0xffffff, count=10)
    wait_for(lambda: member.counters()["rcvd_pkts"] >= 10, "the datagrams")


@pytest.mark.parametrize("link", SHARED_LINKS)
def test_one_daemon_serves_two_interfaces_of_which_one_comes_late(lab, link):
    early, hub = lab.cabled_hosts(links=(link, link))
    early.start_daemon()
    hub.start_daemon("--netdev", "late0", "--workers", "2")
    assert "no interface 'late0'" in hub.daemon.output
    pingpong(hub, early)

    late = Host(lab, link=link)
    late.plug("wire3", hub, "late0")
    late.configure("wire3", 3, subnet="198.51.100")
    hub.configure("late0", 2, subnet="198.51.100")
    hub.daemon.until_it_says("serving iwarp_late0")
    wait_for(lambda: hub.ipv4 in hub.device()["gids"].values(), "its address")
    serve([late])
    rping(hub, late)
    assert hub.counters()["rcvd_pkts"] and hub.counters("roce_wire2")["rcvd_pkts"]


def test_every_mtu_works_once_the_interface_allows_it(lab):
    client, server = hosts = serve(lab.cabled_hosts(links=("af_packet", "socket")))
    for host in hosts:
        host.ip(f"link set {host.netdev} mtu 9000")
        wait_for(lambda: host.device()["mtu"] == 4096, "the new MTU")

    def resent():
        return sum(host.counters()["retransmitted_pkts"] for host in hosts)

    for mtu in (256, 512, 1024, 2048, 4096):
        before = server.counters()["rcvd_pkts"], resent()
        pingpong(server, client, f"-m {mtu} -s 16384")
        received = server.counters()["rcvd_pkts"] - before[0]
        assert 20 * 16384 // mtu <= received < 40 * 16384 // mtu + resent() - before[1]


def test_the_cm_finds_an_mtu_that_both_hosts_have(own_hosts):
    client, server = own_hosts
    client.ip(f"link set {client.netdev} mtu 9000")
    wait_for(lambda: client.device()["mtu"] == 4096, "the new MTU")
    rping(server, client, size=9000)


def next_roce_packet(raw):
    while UDP not in (packet := Ether(raw.recv(2048))) or packet[UDP].dport != 4791:
        pass
    return packet


@pytest.mark.parametrize("links", [("af_packet", "af_xdp"), ("socket", "dpdk")], ids="-".join)
def test_a_peer_behind_a_router_and_the_fields_of_the_address_vector(lab, links):
    router = Host(lab)
    router.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    hosts = [Host(lab, link=link) for link in links]
    for number, (host, subnet) in enumerate(zip(hosts, ("192.0.2", "198.51.100")), 1):
        host.plug("wire", router, f"leg{number}")
        router.configure(f"leg{number}", 254, subnet=subnet)
        host.configure("wire", number, subnet=subnet)
        host.ip(f"route add default via {subnet}.254")
    pingpong(*serve(hosts))

    for number, host in enumerate(hosts, 1):
        with router.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
            raw.settimeout(30)
            raw.bind((f"leg{number}", ETH_P_ALL))
            send_datagrams(host, 1, "::ffff:203.0.113.1", traffic_class=0x68, hop_limit=7)
            ip = next_roce_packet(raw)[IP]
            assert (ip.dst, ip.tos, ip.ttl) == ("203.0.113.1", 0x68, 7)
            send_datagrams(host, 2, "ff0e::1", traffic_class=0xba, hop_limit=9,
                           flow_label=0xabcde)
            ip = next_roce_packet(raw)[IPv6]
            assert (ip.tc, ip.hlim, ip.fl) == (0xba, 9, 0xabcde)


def test_a_tunnel_is_served_through_sockets(lab):
    client, server = hosts = [Host(lab, link="auto") for _ in range(2)]
    ends = []
    for number, host in enumerate(hosts, 1):
        with host.entered():
            ends.append(lab.cleanup.enter_context(open("/dev/net/tun", "r+b", buffering=0)))
        fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH22x", b"tun0", IFF_TUN_NO_PI))
        host.configure("tun0", number)
    done = threading.Event()

    def carry():
        while not done.is_set():
            for end in select.select(ends, [], [], 0.1)[0]:
                os.write(ends[end is ends[0]].fileno(), end.read(2048))

    carrier = threading.Thread(target=carry)
    carrier.start()
    lab.cleanup.callback(carrier.join)
    lab.cleanup.callback(done.set)
    serve(hosts)
    assert client.device()["link"] == "socket"
    rping(server, client)


def test_too_few_buffers_are_refused_and_the_fewest_allowed_drop_and_recover(lab):
    client, server = hosts = lab.memif_hosts()
    assert "give at least 512" in client.run(*client.daemon_command("--packet-buffers", "8"),
                                             status=1)
    serve(hosts, "--packet-buffers", "512", "--workers", "1")
    pingpong(server, client)

    def overflows():
        send_datagrams(client, 1, f"::ffff:{server.ipv4}", count=5000)
        return client.counters()["drop_no_buffer"]

    # Frames for a peer that has stopped fill the link's ring, and then wait in the buffers.
    server.daemon.popen.send_signal(signal.SIGSTOP)
    try:
        wait_for(overflows, "the buffers to run out")
    finally:
        server.daemon.popen.send_signal(signal.SIGCONT)
    pingpong(server, client, "-s 65536")


def test_a_peer_whose_mac_address_changes(own_hosts):
    client, server = own_hosts
    pingpong(server, client)
    server.ip(f"link set {server.netdev} address 02:00:00:00:00:99")
    client.ip("neigh flush all")
    wait_for(lambda: server.device()["gids"]["0"] == "fe80::ff:fe00:99", "the new GID")
    pingpong(server, client)


def test_a_host_that_does_not_answer_is_an_address_error(own_hosts):
    output = own_hosts[0].start_rdma("rping", "-c", "-a", "192.0.2.77").finish(None)
    assert "RDMA_CM_EVENT_ADDR_ERROR, error -110" in output
