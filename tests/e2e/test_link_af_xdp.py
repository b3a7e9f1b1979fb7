"""The af_xdp link: what its XDP program redirects, its queues, and its start and end."""

import socket

import pytest

from tests.harness.capture import inject
from tests.harness.lab import Host, serve, wait_for
from tests.harness.roce_packets import frame
from tests.harness.stock_tools import pingpong


def hosts_with_queues(lab, queues):
    hosts = [Host(lab, link="af_xdp") for _ in range(2)]
    hosts[0].add_veth("wire1", hosts[1], "wire2", f"numrxqueues {queues} numtxqueues {queues}")
    for number, host in enumerate(hosts, 1):
        host.configure(f"wire{number}", number)
    return hosts


def kernel_discards(host):
    """Counts the packets that reached the kernel socket that reserves UDP port 4791 (0x12B7)."""
    return sum(int(line.split()[-1]) for line in host.run("cat", "/proc/net/udp6").splitlines()
               if ":12B7 " in line)


def test_the_xdp_program_redirects_only_roce_for_our_addresses(lab):
    client, server = lab.cabled_hosts(links=("socket", "af_xdp"))
    server.start_daemon()
    # The kernel takes this address as its own, but it is not the interface's.
    server.ip("addr add 192.0.2.99/32 dev lo")
    ours = [frame(client, server), frame(client, server, vlan=0)]
    inject(client, client.netdev, frame(client, server, vlan=5),
           frame(client, server, ip={"dst": "192.0.2.99"}), *ours)
    wait_for(lambda: server.counters()["drop_unknown_qp"] == len(ours), "our frames")
    assert server.counters()["drop_foreign_address"] == 0
    assert kernel_discards(server) == 1

    server.ip(f"addr add 192.0.2.99/24 dev {server.netdev}")
    wait_for(lambda: "192.0.2.99" in server.device()["gids"].values(), "the new GID")
    inject(client, client.netdev, frame(client, server, ip={"dst": "192.0.2.99"}))
    wait_for(lambda: server.counters()["drop_unknown_qp"] == len(ours) + 1, "the new address")
    assert kernel_discards(server) == 1


def test_every_receive_queue_is_polled(lab):
    client, server = hosts_with_queues(lab, 4)
    server.start_daemon("--workers", "3")
    # The kernel spreads these flows over the queues.
    for _ in range(200):
        with client.entered(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            udp.sendto(b"short", (server.ipv4, 4791))
    wait_for(lambda: server.counters()["drop_truncated"] == 200, "all of them")
    redirected = [line for line in server.run("ethtool", "-S", server.netdev).splitlines()
                  if "xdp_redirect" in line and int(line.split()[-1])]
    assert len(redirected) == 4
    client.start_daemon("--workers", "2")
    pingpong(server, client)


def test_too_many_queues_are_refused_with_a_remedy_that_works(lab):
    host, peer = hosts_with_queues(lab, 65)
    assert "`ethtool -L wire1 rx 4`" in host.run(*host.daemon_command(), status=1)
    peer.run("ethtool", "-L", "wire2", "tx", "4")  # A veth sends to its peer's queues.
    host.run("ethtool", "-L", "wire1", "rx", "4")
    host.start_daemon()


def test_a_killed_daemon_leaves_no_xdp_program_and_starts_again(lab):
    client, server = serve(lab.cabled_hosts(links=("af_xdp", "af_xdp")))
    assert "xdp" in server.ip(f"link show {server.netdev}")
    server.daemon.kill()
    assert "xdp" not in server.ip(f"link show {server.netdev}")
    server.start_daemon()
    pingpong(server, client)


def test_the_largest_mtu_works_and_a_larger_one_is_refused(lab):
    client, server = lab.cabled_hosts(mtu=9000, links=("af_xdp", "af_xdp"))
    assert "`ip link set wire1 mtu 3498`" in client.run(*client.daemon_command(), status=1)
    for host in (client, server):
        host.ip(f"link set {host.netdev} mtu 3498")
    serve([client, server])
    pingpong(server, client, "-m 2048 -s 16384")


@pytest.mark.parametrize("dropped, remedy", [("-bpf,-sys_admin", "CAP_BPF"),
                                             ("-net_raw", "CAP_NET_RAW")])
def test_a_missing_capability_is_named(lab, dropped, remedy):
    host, _ = lab.cabled_hosts(links=("af_xdp", "af_xdp"))
    assert remedy in host.run("setpriv", f"--bounding-set={dropped}", *host.daemon_command(),
                              status=1)
