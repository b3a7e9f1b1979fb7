"""Hosts with more than one interface."""

import pytest

from tests.harness.capture import inject
from tests.harness.daemon_tools import verbsctl
from tests.harness.lab import SHARED_LINKS, Host, run_pair, serve, wait_for
from tests.harness.roce_packets import frame
from tests.harness.stock_tools import rping


@pytest.mark.parametrize("daemon", ["private", "shared"])
def test_gid_0_of_one_device_reaches_gid_0_of_another(lab, daemon):
    host, elsewhere = Host(lab), Host(lab)
    for netdev, subnet in (("docker0", "198.51.100"), ("eth0", "192.0.2")):
        host.add_veth(netdev, elsewhere, netdev)
        host.configure(netdev, 1, subnet=subnet)
        elsewhere.ip(f"link set {netdev} up")
    if daemon == "shared":
        serve([host], "--netdev", "docker0")
    for program in ("ibv_rc_pingpong -c", "ibv_ud_pingpong -s 500"):
        command = f"{program} -g 0 -n 20 -e"
        assert "iters in" in run_pair(host, host, f"{command} -d roce_eth0",
                                      f"{command} -d roce_docker0 127.0.0.1")


def test_a_neighbour_may_have_a_link_local_address_that_we_have_on_another_link(lab):
    client, server = lab.cabled_hosts()
    client.ip("link add spare0 type veth peer name spare1")
    client.ip("addr add fe80::1/64 dev spare0 nodad")
    for host, address in ((client, "fe80::2"), (server, "fe80::1")):
        host.ip(f"addr del {host.ipv6}/64 dev {host.netdev}")
        host.ip(f"addr add {address}/64 dev {host.netdev}")
    serve([client], "--netdev", "spare0")
    serve([server])
    assert server.device()["gids"]["2"] == "fe80::1"
    assert "iters in" in run_pair(server, client, "ibv_rc_pingpong -g 2 -n 20 -e",
                                  f"ibv_rc_pingpong -g 2 -n 20 -e -d roce_wire1 {server.ipv4}")


def two_rails(lab, link=None):
    """Returns a client, and a server whose wire2 and rail are in the client's subnet. The client
    has heard wire2 answer ARP for the address of rail."""
    switch, client, server = lab.bridged_hosts(link)
    server.add_veth("rail", switch, "port3")
    switch.ip("link set port3 master bridge0 up")
    client.ip(f"neigh add 192.0.2.3 dev {client.netdev} lladdr {server.mac}")
    server.configure("rail", 3)
    return client, server


@pytest.mark.parametrize("link", SHARED_LINKS)
def test_packets_may_arrive_on_another_interface_in_the_same_subnet(lab, link):
    client, server = two_rails(lab, link)
    serve([client])
    serve([server], "--netdev", "wire2")
    rping(server, client)
    assert server.counters("roce_wire2")["drop_foreign_address"] == 0
    assert "answers ARP" not in server.daemon.output + verbsctl(server, "doctor")


def test_packets_may_not_arrive_on_an_interface_in_another_subnet(lab):
    client, server = lab.cabled_hosts(links=(None, "af_packet"))
    server.ip("link add private0 up type veth peer name private1")
    server.ip("link set private1 up")
    server.ip("addr add 198.51.100.2/24 dev private0")
    serve([server], "--netdev", "private0")
    inject(client, client.netdev, frame(client, server, ip={"dst": "198.51.100.2"}))
    wait_for(lambda: server.counters()["drop_foreign_address"] == 1, "the drop")
    wait_for(lambda: "arp_ignore=1" in verbsctl(server, "doctor"), "the remedy")


def test_an_unserved_interface_in_the_same_subnet_is_named_with_the_remedy(lab):
    _, server = two_rails(lab, "socket")
    serve([server])
    finding = "wire2 is in the subnet of rail and answers ARP for it"
    server.daemon.until_it_says(finding)
    for text in (server.daemon.output, verbsctl(server, "doctor")):
        assert text.count(finding) == 1 and "arp_ignore=1" in text
    server.run("sysctl", "net.ipv4.conf.all.arp_ignore=1")
    assert finding not in verbsctl(server, "doctor")
