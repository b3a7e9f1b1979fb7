"""How the daemon finds a next hop: under firewalls and routing rules, and when it has gone."""

import pytest

from tests.harness.daemon_tools import start_script
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import FAMILIES, Lab, run_pair, serve, wait_for
from tests.harness.stock_tools import rping

NEIGHBOUR_DISCOVERY = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }"


@pytest.fixture(scope="module", params=[("socket", "af_packet"), ("af_xdp", "dpdk")], ids="-".join)
def pair(installed, request):
    with Lab(installed) as lab:
        yield serve(lab.cabled_hosts(links=request.param))


@pytest.fixture
def ends(pair):
    """Yields each host as the client of the other, with nothing that an earlier test has set."""
    yield pair, pair[::-1]
    for host in pair:
        host.run("nft", "add table inet firewall; delete table inet firewall")
        host.ip(f"link set {host.netdev} arp on")
        host.ip("neigh flush all nud all")


def forget_neighbours(*hosts):
    for host in hosts:
        host.ip("neigh flush all")


def ping_over_rdma(server, client, address, options=""):
    """Unlike a pingpong, this makes no TCP connection, which would resolve the neighbour."""
    common = f"-a {address} -C 2 -V"
    assert "rdma-ping-1" in run_pair(server, client, f"rping -s {common}",
                                     f"rping -c -v {common} {options}")


def admit_only(host, *rules):
    host.run("nft", "add table inet firewall; add chain inet firewall out "
             "{ type filter hook output priority 0; policy drop; }; "
             + "; ".join(f"add rule inet firewall out {rule} accept" for rule in rules))


def test_a_firewall_need_let_out_only_what_the_link_sends_or_ping(ends):
    for host in ends[0]:
        admit_only(host, NEIGHBOUR_DISCOVERY, "udp dport 4791" if host.link == "socket"
                   else "meta l4proto { icmp, ipv6-icmp }")
    for client, server in ends:
        for family in FAMILIES:
            forget_neighbours(client, server)
            ping_over_rdma(server, client, getattr(server, family))


def test_an_interface_with_arp_off(ends):
    client, server = ends[0]
    for host, peer in ends:
        host.ip(f"link set {host.netdev} arp off")
        for family in FAMILIES:
            host.ip(f"neigh replace {getattr(peer, family)} dev {host.netdev} lladdr {peer.mac}")
    for family in FAMILIES:
        ping_over_rdma(server, client, getattr(server, family))


def test_a_peer_that_is_back_with_a_new_mac_address(ends):
    for number, (client, server) in enumerate(ends):
        for step, family in enumerate(FAMILIES):
            ping_over_rdma(server, client, getattr(server, family))
            server.ip(f"link set {server.netdev} address 02:00:00:00:0{number}:1{step}")
            wait_for(lambda: server.device()["gids"]["0"].endswith(f"1{step}"), "the new GID")
            forget_neighbours(client)
            ping_over_rdma(server, client, getattr(server, family))
            # A veth delivers frames for the old address too, so success alone would prove nothing.
            assert server.mac in client.ip(f"neigh show {getattr(server, family)}")


def test_a_route_that_only_a_rule_for_the_source_address_finds(ends):
    for number, (client, server) in enumerate(ends, 1):
        server.run("sysctl", "net.ipv4.conf.all.arp_ignore=2")
        for version, family, far in ((4, "ipv4", f"198.51.100.{number}"),
                                     (6, "ipv6", f"fd00:1::{number}")):
            source = getattr(client, family)
            server.ip(f"addr add {far} dev {server.netdev}" + " preferred_lft 0" * (version == 6))
            wait_for(lambda: far in server.device()["gids"].values(), "the new GID")
            client.ip(f"-{version} route add {far} via {getattr(server, family)} table 100")
            client.ip(f"-{version} rule add from {source} table 100")
            ping_over_rdma(server, client, far, f"-I {source}")
            ping_over_rdma(OnIwarp(server), OnIwarp(client), far, f"-I {source}")


def test_an_ipv4_route_through_an_ipv6_gateway(ends):
    client, server = ends[1]
    far = "203.0.113.1"
    server.run("sysctl", "net.ipv4.conf.all.arp_ignore=2")
    server.ip(f"addr add {far} dev {server.netdev}")
    wait_for(lambda: far in server.device()["gids"].values(), "the new GID")
    client.ip(f"route add {far} via inet6 {server.ipv6} dev {client.netdev}")
    ping_over_rdma(server, client, far)


def test_rtr_and_an_address_handle_need_a_next_hop_that_answers(lab):
    hosts = serve(lab.cabled_hosts(links=("socket", "af_packet")))
    running = []
    for host, peer in (hosts, hosts[::-1]):
        for index, there, absent in ((1, f"::ffff:{peer.ipv4}", "::ffff:192.0.2.77"),
                                     (2, peer.ipv6, "fd00::77")):
            expected = {f"{verb}={gid}": result for verb in ("rtr", "ah")
                        for gid, result in ((there, "OK"), (absent, "ETIMEDOUT"))}
            running.append((expected, start_script(host, "resolve_paths.py", f"roce_{host.netdev}",
                                                   index, *expected)))
    for expected, program in running:
        assert dict(line.split() for line in program.finish().splitlines()) == expected
    assert "the next hop to 192.0.2.77 does not answer on wire1" in hosts[0].daemon.output
    rping(*hosts)
