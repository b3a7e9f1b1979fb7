"""The dpdk link, over memif: its TAP, its carrier, and what it refuses."""

import pytest

from tests.harness.lab import Host, preloading, result_rows, run_tool, serve, start_pair, wait_for


def test_the_daemon_makes_the_tap_and_makes_it_again(lab):
    client, server = lab.memif_hosts()
    client.ip(f"link del {client.netdev}")
    client.dpdk_port += ",mac=02:00:00:00:00:42"
    serve([client, server])
    for _ in range(2):
        assert client.mac == "02:00:00:00:00:42"
        client.configure(client.netdev, 1)
        wait_for(lambda: client.ipv4 in client.device()["gids"].values(), "the address")
        client.until_port_is("up")
        assert "iters in" in run_tool(server, client, "ibv_rc_pingpong -g 1 -c -n 20")
        client.ip(f"link del {client.netdev}")
        wait_for(lambda: f"{client.netdev}: <NO-CARRIER" not in (links := client.ip("link"))
                 and ",UP" in links.partition(client.netdev)[2], "the TAP")
    client.stop_daemon()
    assert client.netdev not in client.ip("link")


def test_jumbo_frames_with_no_capability(lab):
    client, server = hosts = lab.memif_hosts(mtu=9000)
    for host in hosts:
        host.prefix = ["setpriv", "--bounding-set=-all"]
    serve(hosts)
    for host in hosts:
        host.prefix = []
    # The kernel may have sent frames of its own before the port was up.
    dropped = client.counters()["drop_tx_failed"]
    assert "1 received" in client.run("ping", "-c", "1", "-M", "do", "-s", "8972", server.ipv4)
    assert result_rows(run_tool(server, client, "ib_write_bw -x 1 -F -m 4096 -n 200"))
    assert client.counters()["drop_tx_failed"] == dropped

    client.ip(f"link set {client.netdev} mtu 16000")
    client.daemon.until_it_says("cannot carry MTU 16000: `ip link set wire1 mtu 9190`")
    client.until_port_is("down")
    client.ip(f"link set {client.netdev} mtu 9190")
    client.until_port_is("up")


@pytest.mark.parametrize("role", ["client", "server"])
def test_a_peer_that_is_killed_in_traffic_can_come_back(lab, role):
    hosts = serve(lab.memif_hosts())
    victim, survivor = hosts if role == "client" else hosts[::-1]
    perftest = "ib_write_bw -x 1 -F -b -D 100"
    serving, sending = start_pair(victim, survivor, perftest, f"{perftest} {victim.ipv4}")
    sending.until(lambda: survivor.counters()["rcvd_pkts"] > 1000, "traffic")
    victim.daemon.kill()
    survivor.until_port_is("down")
    for program in (sending, serving):
        program.stop()

    victim.start_daemon()
    for host in hosts:
        host.until_port_is("up")
    assert "iters in" in run_tool(victim, survivor, "ibv_rc_pingpong -g 1 -c -n 20")
    survivor.stop_daemon()


def test_a_daemon_can_stop_while_its_peer_disconnects(lab):
    client, server = lab.memif_hosts()
    server.start_daemon()
    client.start_daemon(prefix=preloading("slow-interrupt-thread"))
    client.until_port_is("up")
    server.daemon.kill()
    client.daemon.popen.terminate()
    client.daemon.finish()


@pytest.mark.parametrize("netdev, port, prefix, message", [
    ("tap0", "fffe:ff:1f.7", [], "no PCI device fffe:ff:1f.7: `lspci -D`"),
    ("tap0", "net_nothing0", [], "install its driver"),
    ("lo", "net_memif0", [], "must be a new name or an idle TAP"),
    ("tap0", "net_memif0", ["setpriv", "--bounding-set=-net_admin"], "CAP_NET_ADMIN"),
])
def test_a_port_that_cannot_be_opened_says_why(lab, netdev, port, prefix, message):
    assert message in Host(lab).run(*prefix, lab.verbsd, "--netdev", netdev, "--dpdk-port", port,
                                    status=1)
