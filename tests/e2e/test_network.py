"""The daemon follows the kernel's links, addresses, routes and neighbours."""

from tests.lab import Host, run_pair, run_tool, wait_for


def device(host):
    return host.report("status")["devices"][f"roce_{host.netdev}"]


def pingpong(server, client, options=""):
    assert "iters in" in run_tool(server, client, f"ibv_rc_pingpong -g 1 -c -n 20 {options}")


def test_link_and_address_changes_are_events(own_hosts):
    client, server = own_hosts
    watching = server.start_rdma("stdbuf", "-oL", "ibv_asyncwatch")
    watching.until_it_says("async event FD")

    server.ip(f"addr add 192.0.2.20/24 dev {server.netdev}")
    watching.until_it_says("IBV_EVENT_GID_CHANGE")
    server.ip(f"addr del {server.ipv6}/64 dev {server.netdev}")
    wait_for(lambda: "2" not in device(server)["gids"], "the GID to go")
    assert "GID[  3]:\t\t::ffff:192.0.2.20" in server.start_rdma("ibv_devinfo", "-v").finish()

    server.ip(f"link set {server.netdev} down")
    watching.until_it_says("IBV_EVENT_PORT_ERR (10), port 1")
    assert "PORT_DOWN" in server.start_rdma("ibv_devinfo").finish()
    server.ip(f"link set {server.netdev} up")
    watching.until_it_says("IBV_EVENT_PORT_ACTIVE")
    assert server.counters()["link_downed"] == 1
    wait_for(lambda: device(client)["state"] == "up", "the peer's carrier")
    pingpong(server, client)


def test_an_interface_that_is_made_again_is_served_again(own_hosts):
    client, server = own_hosts
    client.ip(f"link del {client.netdev}")
    wait_for(lambda: device(server)["state"] == "down", "the port to go down")
    client.ip(f"link add {client.netdev} type veth peer name {server.netdev} netns {server.name}")
    for number, host in enumerate(own_hosts, 1):
        host.configure(host.netdev, number)
    for host in own_hosts:
        wait_for(lambda: device(host)["state"] == "up", "the port to come up")
    pingpong(server, client)


def test_every_mtu_works_once_the_interface_allows_it(own_hosts):
    client, server = own_hosts
    for host in own_hosts:
        host.ip(f"link set {host.netdev} mtu 9000")
        wait_for(lambda: device(host)["mtu"] == 4096, "the new MTU")
    for mtu in (256, 512, 1024, 2048, 4096):
        before = server.counters()["rcvd_pkts"]
        pingpong(server, client, f"-m {mtu} -s 16384")
        assert 20 * 16384 // mtu <= server.counters()["rcvd_pkts"] - before < 40 * 16384 // mtu


def test_the_cm_finds_an_mtu_that_both_hosts_have(own_hosts):
    client, server = own_hosts
    client.ip(f"link set {client.netdev} mtu 9000")
    wait_for(lambda: device(client)["mtu"] == 4096, "the new MTU")
    common = f"-a {server.ipv4} -C 2 -V -v -S 9000"
    assert "rdma-ping-1" in run_pair(server, client, f"rping -s {common}", f"rping -c {common}")


def test_a_peer_behind_a_router(lab):
    router = Host(lab)
    router.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    hosts = Host(lab), Host(lab)
    for number, (host, subnet) in enumerate(zip(hosts, ("192.0.2", "198.51.100")), 1):
        router.ip(f"link add leg{number} type veth peer name wire netns {host.name}")
        router.configure(f"leg{number}", 254, subnet=subnet)
        host.configure("wire", number, subnet=subnet)
        host.ip(f"route add default via {subnet}.254")
        host.start_daemon()
    pingpong(*hosts)


def test_a_peer_whose_mac_address_changes(own_hosts):
    client, server = own_hosts
    pingpong(server, client)
    server.ip(f"link set {server.netdev} address 02:00:00:00:00:99")
    client.ip("neigh flush all")
    wait_for(lambda: device(server)["gids"]["0"] == "fe80::ff:fe00:99", "the new GID")
    pingpong(server, client)


def test_a_host_that_does_not_answer_is_an_address_error(own_hosts):
    output = own_hosts[0].start_rdma("rping", "-c", "-a", "192.0.2.77").finish(None)
    assert "RDMA_CM_EVENT_ADDR_ERROR, error -110" in output
