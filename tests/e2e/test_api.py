"""The C++ tests in tests/api, and rdma-core's own suite, on the RoCE device."""

import re
from pathlib import Path

import pytest

from tests.harness import gtest
from tests.harness.checked_traffic import TRANSPORTS, Connection
from tests.harness.daemon_tools import loopback_host, start_capture
from tests.harness.lab import Host, run_tool, wait_for
from tests.harness.rdma_core_suite import run_suite


@pytest.mark.parametrize("case", gtest.cases_for("roce"))
def test_case(hosts, case):
    host = hosts[0]
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    wait_for(lambda: not host.resources(), "the daemon to release what the program left")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_cases_of_data_and_memory_as_packets(lab, transport):
    """A case's QPs share a worker, and so use direct transfers, except while a capture runs."""
    host = loopback_host(lab)
    device, packets = f"{transport}_lo", lab.dir / "packets"
    start_capture(host, "capture", device, "--snaplen", "64", "-w", packets)
    for case in gtest.cases_for(transport):
        if re.match(r"(Transfer|Queues|LastSend|Memory|Reregistration|Unmapping|ShortMessage)\.",
                    case):
            command = gtest.command("api-tests", case)
            gtest.check(host.start_rdma(*command, env={"VERBSD_DEVICES": device}).finish())
    assert packets.stat().st_size > 100_000


def test_heaps_where_a_stack_with_no_limit_puts_mappings_below_the_break(lab):
    for case in ("heap_shrinks", "threads_heap_shrinks"):
        command = gtest.command("api-tests", f"Unmapping/EachWay.*/{case}")
        gtest.check(Host(lab).start_rdma("prlimit", "--stack=unlimited", *command).finish())


@pytest.mark.parametrize("case", [case for case in gtest.cases("api-tests") if "LateEv" in case])
def test_late_events(lab, case):
    """These cases are slow, and depend on neither the transport nor the memory access method."""
    host = loopback_host(lab)
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    assert host.counters()["lost_events"] == 0


def test_a_program_can_have_max_qp_queue_pairs(lab):
    """tests/interop tries the other limits, which take longer."""
    program = loopback_host(lab).start_rdma(*gtest.command("api-tests", "Advertised.Qps"))
    gtest.check(program.finish())


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_last_send_arrives_while_other_programs_keep_the_worker_busy(hosts, transport):
    host = hosts[0]
    floods = [Connection(*hosts, transport).under_way() for _ in range(3)]
    case = "Cm.ALastSendArrivesThoughItsProcessDisconnectsOrExitsAtOnce"
    try:
        gtest.check(host.start_rdma(*gtest.command("api-tests", case),
                                    env={"VERBSD_DEVICES": f"{transport}_{host.netdev}"}).finish())
    finally:
        for flood in floods:
            flood.kill()


def test_local_writes_in_shared_pages_take_no_packets(lab):
    host = Host(lab, link="none")
    host.netdev, host.share_pages = "lo", True
    host.start_daemon("--workers", "1")
    run_tool(host, host, "ib_write_bw -x 1 -F -s 65536 -n 100", "127.0.0.1")
    counters = host.counters()
    # The server's QP stays in RTR, and so gets the first WRITE as 16 packets, and sends an ACK.
    assert (counters["rx_write_requests"], counters["sent_pkts"]) == (100, 99 + 16 + 1)
    assert counters["shared_page_bytes"] == 2 * 100 * 65536


def test_rdma_core_suite(hosts):
    results = run_suite(hosts[0], f"roce_{hosts[0].netdev}")
    required = set((Path(__file__).parent / "rxe-passes.txt").read_text().split())
    cm = {name for name in results if ".test_rdmacm." in name}
    xrc = {name for name in results if "xrc" in name and "mlx5" not in name}
    odp = {name for name in results if ".test_odp." in name and "huge" not in name}
    added = {name for name in results
             if re.search("rereg|test_parent_domain", name) and "huge" not in name}
    assert (len(required), len(cm), len(odp), len(xrc)) == (87, 10, 15, 7) and len(added) >= 9
    assert [name for name in required | cm | odp | added | xrc if results.get(name) != "ok"] == []
