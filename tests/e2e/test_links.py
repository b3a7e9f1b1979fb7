"""The same stock programs over each link, and between different ones."""

import json

import pytest

from tests.harness.lab import FAMILIES, MIB, Lab, result_rows, run_tool, serve, wait_for
from tests.harness.stock_tools import mckey, rping

# The client's link, the server's, and the workers in each daemon.
PAIRS = [("af_packet", "af_packet", 1), ("af_xdp", "af_xdp", 2), ("socket", "socket", 2),
         ("memif", "memif", 2), ("af_packet", "af_xdp", 1), ("af_xdp", "socket", 1),
         ("socket", "af_packet", 1)]
# These count GSO probes, packets in flight when a program ends, and iperf3 overrunning a TAP.
HARMLESS = {"drop_uncut_probe", "drop_stale_response", "drop_unknown_qp", "drop_qp_state",
            "drop_queue_full"}


@pytest.fixture(scope="module", params=PAIRS, ids=lambda pair: "-".join(pair[:2]))
def pair(installed, request):
    """The server, then the client. No packet may be damaged or lost."""
    *links, workers = request.param
    with Lab(installed) as lab:
        hosts = lab.memif_hosts() if "memif" in links else lab.cabled_hosts(links=links)
        # The kernel may have sent to a TAP before its port had a peer.
        before = [host.counters() for host in serve(hosts, "--workers", workers)]
        yield hosts[::-1]
        for host, old in zip(hosts, before):
            drops = {name for name, value in host.counters().items()
                     if name.startswith("drop_") and value != old[name]}
            assert drops <= HARMLESS
        for host in hosts:
            host.stop_daemon()


@pytest.mark.parametrize("family", FAMILIES)
def test_rping(pair, family):
    rping(*pair, getattr(pair[0], family))


@pytest.mark.parametrize("command", ["read_bw -x 2 -n 100", "send_lat -x 1 -n 100"])
def test_perftest(pair, command):
    assert len(result_rows(run_tool(*pair, f"ib_{command} -F"))) == 1


@pytest.mark.parametrize("kind, gid", [("uc", 1), ("ud", 2)])
def test_unreliable_services(pair, kind, gid):
    assert "50 iters in" in run_tool(*pair, f"ibv_{kind}_pingpong -c -g {gid} -n 50")


def test_multicast_between_raw_links(lab):
    mckey(*serve(lab.cabled_hosts(links=("af_xdp", "af_packet"))), "ipv4", "239.1.1.1")


def test_ping_and_iperf3_share_the_interface_with_perftest(pair):
    server, client = pair
    iperf3 = client.start("iperf3", "-s", "-1", "--forceflush")
    iperf3.until_it_says("listening")
    perftest = ["ib_write_bw", "-x", "1", "-F", "-q", "2", "-u", "17", "-D", "100"]
    serving = server.start_rdma(*perftest)
    serving.until(lambda: ":18515" in server.run("ss", "-Hltn"), "listening")

    def flows():
        before = server.counters()["rx_write_requests"]
        wait_for(lambda: server.counters()["rx_write_requests"] > before, "WRITEs")

    sending = client.start_rdma(*perftest, server.ipv4)
    flows()
    for address in (server.ipv4, server.ipv6):
        client.run("ping", "-c", "3", "-i", "0.01", "-w", "60", address)
    # The receiver must end the run (-R). If the sender does, what is still in the sockets' buffers
    # goes uncounted.
    report = json.loads(server.run("iperf3", "-c", client.ipv4, "-R", "-n", "8M", "-J"))
    assert report["end"]["sum_received"]["bytes"] >= 8 * MIB
    flows()
    assert sending.running
    for process in (sending, serving, iperf3):
        process.stop()
