"""Increments the counters that no feature's test does, and checks that every one is covered."""

import re
import struct

import pytest

from tests.harness import gtest
from tests.harness.capture import inject
from tests.harness.counter_coverage import COUNTERS, counter_values
from tests.harness.daemon_tools import loopback_host, send_datagrams, stuck_worker
from tests.harness.lab import ROOT, run_pair, serve, start_server, wait_for
from tests.harness.raw_client import RawClient
from tests.harness.roce_packets import frame


def deltas(host, before, device=None):
    return {name: value - before[name] for name, value in host.counters(device).items()
            if value != before[name]}


@pytest.mark.parametrize("case, counters", [
    ("Transfer.EachOperationMovesExactlyItsBytes", "rdma_sends rx_read_requests memory_calls"),
    ("Transfer.AShortReceiveFailsBothEnds",
     "req_remote_invalid_request resp_invalid_request resp_local_length_error resp_cqe_error"),
    ("Transfer.ABadRkeyChangesNothingAndRaisesAnEvent",
     "req_remote_access_errors resp_remote_access_errors req_cqe_error"),
    ("Transfer.WorkPostedToAQpInErrorIsFlushed", "req_cqe_flush_error resp_cqe_flush_error"),
    ("Transfer.WithNoReceiveFiniteRetriesEndAndSevenWaits",
     "out_of_buffer rnr_nak_retry_err req_rnr_retries_exceeded"),
    ("Transfer.APeerThatIsGoneExhaustsTheRetries",
     "retransmitted_pkts req_transport_retries_exceeded"),
    ("Memory.AnImplicitRegionFollowsMappingsAsTheyComeAndGo", "memory_faults"),
    ("Queues.ArmingGivesOneEventAndSolicitedOnlyWaitsForOne", "completion_events"),
    ("Queues.OverrunIsAnEventAndFailsTheQp", "cq_overruns"),
    ("BrokenRings.AnImpossibleIndexFailsOnlyItsQp", "corrupt_rings"),
    ("BrokenRings.AMalformedRequestCompletesWithAnError", "bad_work_requests"),
])
def test_an_api_test_increments_its_counters(pair, case, counters):
    host = pair[0]
    before = host.counters()
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    assert set(counters.split()) <= deltas(host, before).keys()


def test_datagrams_for_hosts_that_no_longer_answer(lab):
    """This needs a raw link: on the socket link, it is the kernel that drops the datagrams."""
    host, _ = lab.cabled_hosts(links=("af_packet", None))
    serve([host])
    case = gtest.command("api-tests", "Datagram.HostsThatNoLongerAnswerDoNotStarveTheOthers")
    gtest.check(host.start_rdma(*case).finish())
    assert host.counters()["drop_no_neighbour"] > 0


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_connections_are_counted_at_both_ends(pair, transport):
    client, server = pair
    ends = [(host, f"{transport}_{host.netdev}") for host in pair]
    before = [host.counters(device) for host, device in ends]
    rping = f"env VERBSD_DEVICES={ends[0][1]},{ends[1][1]} rping -a {server.ipv4} -C1"
    client.start_rdma(*rping.split(), "-c").finish(None)
    run_pair(server, client, f"{rping} -s", f"{rping} -c")
    active, passive = (deltas(host, earlier, device).items()
                       for (host, device), earlier in zip(ends, before))
    assert {"cm_connects": 2, "cm_rejected": 1, "cm_established": 1}.items() <= active
    assert {"cm_requests": 1, "cm_established": 1, "cm_disconnected": 1}.items() <= passive


def test_a_connection_that_times_out(lab):
    client, server = lab.cabled_hosts()
    client.start_daemon("--iwarp-timeout-ms=100")
    server.run("nft", "add table ip deaf; "
               "add chain ip deaf input { type filter hook input priority 0; policy drop; }")
    client.start_rdma("env", "VERBSD_DEVICES=iwarp_wire1", "rping", "-ca", server.ipv4).finish(None)
    assert client.counters("iwarp_wire1")["cm_failed"] == 1


def test_a_congestion_notification(pair):
    client, server = pair
    start_server(server, "ibv_ud_pingpong", "-g1", "-s64")
    (qp,) = server.report("res")["qp"]
    inject(client, client.netdev,
           frame(client, server, opcode=0x81, dqpn=qp["lqpn"], payload=bytes(16)))
    wait_for(lambda: server.counters()["rp_cnp_ignored"] == 1, "the counter")


def test_an_event_that_nobody_can_read(lab):
    host = loopback_host(lab)
    raw = RawClient(host)
    get_context = 0
    # RawClient discards the reply's descriptor, which closes the asynchronous event channel.
    assert raw.open_device() == 0 and raw.uverbs(get_context, struct.pack("Q", 0)) == 0
    host.ip("link set lo down")
    wait_for(lambda: host.counters()["lost_events"], "the counter")
    assert host.counters()["link_downed"] == 1


@pytest.mark.parametrize("counter, buffers", [("drop_queue_full", 3072), ("drop_no_buffer", 512)])
def test_packets_for_a_worker_that_is_stuck(lab, counter, buffers):
    host = loopback_host(lab, "--workers=2", f"--packet-buffers={buffers}")
    with stuck_worker(host.daemon.pid, 1):
        send_datagrams(host, 1, "::ffff:127.0.0.1", qp=3, count=3000)
    assert host.counters()[counter] > 0


def counters_in_the_source():
    """Returns all but the TERMINATE counters, which are made from a table in another file."""
    names = re.findall(r'X\(k\w+, "(\w+)"', (ROOT / "protocol/counters.h").read_text())
    assert len(names) > 80
    return names


def test_every_counter_is_in_the_manual():
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in counters_in_the_source() if f"`{name}`" not in manual] == []


@pytest.mark.after_a_full_run
def test_every_counter_has_moved(lab):
    names = {name for name, _ in counter_values(loopback_host(lab).report("counters"))}
    assert {name for name in names if not name.startswith("terminate_")} \
        == set(counters_in_the_source())
    unmoved = sorted(names - COUNTERS)
    assert not unmoved, f"no test moves {' '.join(unmoved)}"
