"""XRC between hosts, on the wire, and between workers. tests/api/xrc_test.cc has the verbs."""

import re

from tests.harness import gtest
from tests.harness.capture import capturing, rows_of
from tests.harness.daemon_tools import loopback_host
from tests.harness.lab import run_tool, until_released

XRC_SEND_FIRST, XRC_SEND_MIDDLE, XRC_SEND_LAST, XRC_ACKNOWLEDGE = 0xa0, 0xa1, 0xa2, 0xb1


def test_pingpong_sends_standard_packets(hosts):
    client, server = hosts
    capture = client.lab.dir / "xrc.pcap"
    with capturing(client, capture, client.netdev):
        output = run_tool(server, client, "ibv_xsrq_pingpong -g 1 -m 1024 -s 2500 -n 5")
    srqs = dict(zip((client.ipv4, server.ipv4), re.findall(r"SRQN (\w+)", output)))
    for host in hosts:
        # With GSO a captured datagram may hold several packets, of which this reads the first.
        rows = rows_of(capture, "infiniband.bth.opcode", "udp.payload",
                       where=f"ip.dst == {host.ipv4} && infiniband.bth.destqp != 1")
        opcodes = {int(opcode) for opcode, _ in rows}
        assert {XRC_SEND_FIRST, XRC_ACKNOWLEDGE} <= opcodes
        assert opcodes <= {XRC_SEND_FIRST, XRC_SEND_MIDDLE, XRC_SEND_LAST, XRC_ACKNOWLEDGE}
        xrceths = {packet[24:32] for opcode, packet in rows if int(opcode) != XRC_ACKNOWLEDGE}
        assert xrceths == {f"00{srqs[host.ipv4]}"}


def test_the_log_explains_why_a_target_qp_is_not_shared_between_workers(lab):
    host = loopback_host(lab, "--workers", "2")
    case = "Xrc.ATargetLastsUntilItsLastHandleGoes"
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    host.daemon.until_it_says("cannot reach the other's SRQs")
    host.daemon.until_it_says("is on another worker: for processes to share XRC target QPs, set")


def test_a_stalled_context_delays_a_shared_target_qp_and_loses_nothing(lab):
    host = loopback_host(lab, "--workers", "1")
    cases = [case for case in gtest.cases("api-tests") if case.startswith("StalledXrc.")]
    for case in cases:
        gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    assert host.counters()["memory_stalls"] >= len(cases) > 0
    until_released(host)
