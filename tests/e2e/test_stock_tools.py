"""Unmodified programs between two hosts."""

import re

import pytest

from tests.harness.lab import FAMILIES, MIB, assert_no_warnings, result_rows, run_pair, run_tool
from tests.harness.stock_tools import CMTIME_USES_TCP, check_every_size, mckey

GID = {"ipv4": 1, "ipv6": 2}


@pytest.fixture(scope="module", autouse=True)
def the_network_is_healthy_so_nothing_is_a_warning(hosts):
    yield
    assert_no_warnings(hosts)


@pytest.fixture(autouse=True)
def traffic_crosses_the_wire_and_none_is_lost(hosts, request):
    before = [host.counters() for host in hosts]
    yield
    for host, old in zip(hosts, before):
        new = host.counters()
        assert new["local_pkts"] == old["local_pkts"] or "mckey" in request.node.name
        assert new["drop_bad_icrc"] == 0
        # After 20 ms with no ACK, a QP releases its share of the window, so a stall can overfill
        # the ring. test_congestion.py tests many QPs with no stall.
        many_qps = re.search("-q 64|every_size", request.node.name)
        assert many_qps or new["drop_rx_ring_full"] == old["drop_rx_ring_full"]


def test_each_host_sees_only_its_own_device(hosts):
    for host in hosts:
        output = host.start_rdma("ibv_devinfo", "-v").finish()
        assert output.count("hca_id") == 2
        for fact in (f"roce_{host.netdev}", "PORT_ACTIVE", "1024 (3)", "Ethernet",
                     f"GID[  1]:\t\t::ffff:{host.ipv4}, RoCE v2", f"GID[  2]:\t\t{host.ipv6},"):
            assert fact in output


@pytest.mark.parametrize("command", [
    "rc -g 1", "rc -g 1 -e", "rc -g 1 -N", "rc -g 0", "rc -g 2", "rc -g 1 -m 256 -s 3001",
    "rc -g 1 -o", "rc -g 1 -o -P", "rc -g 1 -t", f"rc -g 1 -s {8 * MIB} -n 2",
    "uc -g 1", "uc -g 2", "ud -g 1", "ud -g 2", "srq -g 1", "srq -g 2 -e"])
def test_pingpong(hosts, command):
    client, server = hosts
    kind, options = command.split(" ", 1)
    before = server.counters()["rdma_recvs"]
    output = run_tool(server, client, f"ibv_{kind}_pingpong -c {options}")
    assert "iters in" in output
    assert server.counters()["rdma_recvs"] > before


def test_perftest_at_every_size(hosts):
    client, server = hosts
    before = server.counters()["shared_page_bytes"]
    check_every_size(server, client, "-x 1")
    assert (server.counters()["shared_page_bytes"] - before > 48 * MIB) == server.share_pages


@pytest.mark.parametrize("command", [
    "ib_atomic_bw -A FETCH_AND_ADD", "ib_atomic_bw -A CMP_AND_SWAP",
    "ib_atomic_lat -A FETCH_AND_ADD", "ib_atomic_lat -A CMP_AND_SWAP",
    "ib_write_bw -b", "ib_write_lat -I 64 -s 64"])
def test_perftest(hosts, command):
    client, server = hosts
    assert len(result_rows(run_tool(server, client, f"{command} -x 1 -F -n 200"))) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("command", [
    "ib_send_lat -c UC", "ib_write_bw -c UC -s 1024", "ib_send_lat -c UD",
    "ib_send_bw -c UD -s 1024", "ib_send_bw --use-srq", "ib_send_lat -e",
    "ib_write_bw -q 64 -s 8192", "ib_read_bw -q 64 -s 8192"])
def test_perftest_options(hosts, command, family):
    client, server = hosts
    output = run_tool(server, client, f"{command} -x {GID[family]} -F -n 100")
    assert len(result_rows(output)) == 1


@pytest.mark.parametrize("command", ["ib_write_bw", "ib_read_lat", "ib_send_lat -c UD"])
def test_perftest_through_the_cm(hosts, command):
    client, server = hosts
    assert len(result_rows(run_tool(server, client, f"{command} -R -F -n 100"))) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("server_command, client_command, wanted", [
    ("rping -s -a {server} -C 10 -V -S 5000", "rping -c -a {server} -C 10 -V -v -S 5000",
     "rdma-ping-9"),
    ("rping -s -a {server} -C 3 -q", "rping -c -a {server} -C 3 -V -v -q", "rdma-ping-2"),
    ("ucmatose -b {server} -c 20", "ucmatose -s {server} -c 20", "return status 0"),
    ("ucmatose -b {server} -m", "ucmatose -s {server} -m", "return status 0"),
    ("udaddy -b {server}", "udaddy -s {server}", "return status 0"),
    ("rdma_server -s {server}", "rdma_client -s {server}", "end 0"),
], ids=["rping", "rping-own-qp", "ucmatose", "ucmatose-migrate", "udaddy", "rdma_client"])
def test_cm_tool(hosts, family, server_command, client_command, wanted):
    client, server = hosts
    address = getattr(server, family)
    commands = (command.format(server=address) for command in (server_command, client_command))
    assert wanted in run_pair(server, client, *commands)


@pytest.mark.parametrize("family", ["ipv4"] if CMTIME_USES_TCP else FAMILIES)
def test_cmtime(hosts, family):
    client, server = hosts
    commands = (f"cmtime {role} {getattr(server, family)} -c 200" for role in ("-b", "-s"))
    assert "disconnect" in run_pair(server, client, *commands, server_ends=CMTIME_USES_TCP)


@pytest.mark.parametrize("family, group", [("ipv4", "239.1.1.1"), ("ipv6", "ff0e::1:1")])
def test_mckey(hosts, family, group):
    mckey(*hosts, family, group)
