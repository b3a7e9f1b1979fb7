"""Hosts with more than one interface."""

import pytest

from tests.harness.lab import Host, run_pair, serve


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
