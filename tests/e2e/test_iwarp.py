"""Unmodified programs, the API tests and rdma-core's suite, on iWARP."""

import contextlib
import json
import socket
import struct
from pathlib import Path

import pytest

from tests.harness import gtest
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import (Host, result_rows, run_pair, run_tool, start_pair, start_server,
                               wait_for)
from tests.harness.raw_client import LISTEN, OPEN_CM, RawClient
from tests.harness.rdma_core_suite import run_suite
from tests.harness.stock_tools import CMTIME_USES_TCP, check_every_size


@pytest.fixture
def ends(hosts):
    """The server, then the client."""
    ends = [OnIwarp(host) for host in reversed(hosts)]
    before = [end.counters() for end in ends]
    yield ends
    assert ends[0].counters()["rcvd_pkts"] > before[0]["rcvd_pkts"]
    assert [name for end, old in zip(ends, before) for name, value in end.counters().items()
            if name.startswith("terminate") and value != old[name]] == []


@pytest.fixture(scope="module")
def loopback(shared_lab):
    host = Host(shared_lab)
    host.netdev, host.ipv4, host.ipv6 = "lo", "127.0.0.1", "::1"
    host.start_daemon()
    return [OnIwarp(host)] * 2


CM_TOOLS = {
    "rping": ("rping -s -a {} -C 10 -V -S 5000", "rping -c -a {} -C 10 -V -v -S 5000", "ping-9"),
    "ucmatose": ("ucmatose -b {} -c 20", "ucmatose -s {} -c 20", "return status 0"),
}
if not CMTIME_USES_TCP:
    CM_TOOLS["cmtime"] = ("cmtime -b {} -c 200", "cmtime -s {} -c 200", "disconnect")


def check_cm_tool(ends, tool, address):
    *commands, expected = CM_TOOLS[tool]
    assert expected in run_pair(*ends, *(command.format(address) for command in commands),
                                server_ends=tool != "cmtime")


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
@pytest.mark.parametrize("tool", CM_TOOLS)
def test_cm_tool(ends, tool, family):
    check_cm_tool(ends, tool, getattr(ends[0], family))


def test_perftest_at_every_size(ends):
    check_every_size(*ends, "-R")


@pytest.mark.parametrize("command", ["atomic_lat", "atomic_bw -A CMP_AND_SWAP", "write_bw -b -q 8",
                                     "write_bw -s 8 -t 1", "send_bw --use-srq", "send_lat -e"])
def test_perftest(ends, command):
    assert len(result_rows(run_tool(*ends, f"ib_{command} -R -F -n 200"))) == 1


def test_the_stock_tools_on_iwarp_lo(loopback):
    for tool in CM_TOOLS:
        check_cm_tool(loopback, tool, "127.0.0.1")
    check_cm_tool(loopback, "rping", "::1")
    check_every_size(*loopback, "-R")
    assert len(result_rows(run_tool(*loopback, "ib_atomic_lat -R -F -n 200"))) == 1
    assert loopback[0].counters()["rx_atomic_requests"] == 200
    assert loopback[0].run("ss", "-Htan") == ""


@pytest.mark.parametrize("server, client", [
    ("--iwarp-crc=off", "--iwarp-crc=off"), ("--iwarp-crc=off", "--iwarp-markers=on"),
    ("--iwarp-mpa-revision=1", "--iwarp-crc=on"), ("--iwarp-markers=on", "--iwarp-mpa-revision=1"),
    ("--iwarp-extensions=off", "--iwarp-peer-to-peer=off")])
def test_ends_with_different_settings_agree(lab, server, client):
    hosts = lab.cabled_hosts()
    for host, option in zip(hosts, (server, client)):
        host.start_daemon(option)
    check_cm_tool([OnIwarp(host) for host in hosts], "rping", hosts[0].ipv4)


def test_with_rfc_7306_extensions_off_posting_one_fails_at_once(lab):
    host = lab.cabled_hosts()[0]
    host.start_daemon("--iwarp-extensions", "off")
    report = lab.dir / "report.json"
    case = gtest.command("api-tests", "Iwarp.ExtensionsWorkExactlyWhenTheyAreAdvertised")
    gtest.check(OnIwarp(host).start_rdma(*case, f"--gtest_output=json:{report}").finish())
    assert json.loads(report.read_text())["testsuites"][0]["testsuite"][0]["atomic_cap"] == "0"


def test_a_wildcard_listener_hears_both_transports(own_hosts):
    client, server = own_hosts
    start_server(server, "rping", "-s", "-P", "-a", "0.0.0.0")
    for end in (client, OnIwarp(client)):
        end.start_rdma("rping", "-c", "-a", server.ipv4, "-C", "3", "-V").finish()
        assert end.counters()["rdma_recvs"] == 6


def test_a_tcp_port_that_is_taken_stops_only_iwarp(own_hosts):
    client, server = own_hosts
    server.start("iperf3", "-s", "-p", "7174").until(server.is_listening, "listening")
    assert "Address already in use" in OnIwarp(server).start_rdma("rping", "-s").finish(None)
    server.start_rdma("rping", "-s", "-C", "1", "-a", "0.0.0.0")
    wait_for(lambda: server.resources().get("cm_listeners"), "the listener")
    client.start_rdma("rping", "-c", "-a", server.ipv4, "-C", "1").finish()


def test_a_listener_that_names_no_port_gets_one_that_tcp_has_free(own_hosts):
    host = own_hosts[1]
    with contextlib.ExitStack() as sockets, RawClient(host) as raw:
        with host.entered():
            for port in range(33000, 33900):
                sockets.enter_context(socket.socket()).bind(("", port))
        assert raw.call(OPEN_CM) == 0
        for _ in range(400):
            listener = raw.new_id()
            assert raw.ucma(LISTEN, struct.pack("II", listener, 1)) == 0
            assert raw.destroy_id(listener) == 0
    assert "serves RoCE alone" not in host.daemon.output


def test_a_peer_that_vanishes_in_the_middle_of_a_write(lab):
    switch = lab.switch()
    client, server = (OnIwarp(lab.host_on(switch, number)) for number in (1, 2))
    for end in (client, server):
        end.start_daemon("--iwarp-timeout-ms", "1500")
    command = "ib_write_bw -R -F -s 1048576 -n 100000"
    _, writer = start_pair(server, client, command, f"{command} {server.ipv4}")
    writer.until(lambda: server.counters()["rx_write_requests"] > 10, "writing")
    lost = server.counters()["connections_lost"]
    switch.ip("link set port2 nomaster")
    writer.until_it_says("Failed status 12")
    client.daemon.until_it_says(
        f"to {server.ipv4} port 18515: RETRY_EXC_ERR (status 12): the peer does not answer")
    wait_for(lambda: server.counters()["connections_lost"] > lost,
             "keep-alive at the end that is silent")


@pytest.mark.parametrize("case", gtest.cases_for("iwarp"))
def test_case(hosts, case):
    gtest.check(OnIwarp(hosts[0]).start_rdma(*gtest.command("api-tests", case)).finish())
    wait_for(lambda: not hosts[0].resources(), "the daemon to release what the program left")


def test_rdma_core_suite(lab):
    host = lab.cabled_hosts()[0]
    host.start_daemon()
    required = (Path(__file__).parent / "siw-passes.txt").read_text().split()
    required += [f"tests.test_rdmacm.CMTestCase.test_rdmacm_{name}" for name in
                 ("sync_traffic", "async_read", "async_write", "async_reject_traffic")]
    results = run_suite(OnIwarp(host), f"iwarp_{host.netdev}", *required)
    assert results == dict.fromkeys(required, "ok") and len(results) == 28


def test_a_wildcard_listener_hears_a_device_that_appears_later(lab):
    client, server = lab.cabled_hosts()
    server.ip(f"link set {server.netdev} down name absent")
    client.start_daemon()
    server.start_daemon("--netdev", "lo")
    serving = start_server(server, "rping", "-s", "-a", "0.0.0.0", "-C", "3", "-V")

    server.ip(f"link set absent name {server.netdev}")
    server.ip(f"link set {server.netdev} up")
    server.daemon.until_it_says(f"serving iwarp_{server.netdev}")
    server.until_port_is("up")
    assert "rdma-ping-2" in OnIwarp(client).start_rdma("rping", "-c", "-a", server.ipv4, "-C3",
                                                       "-Vv").finish()
    serving.finish()
