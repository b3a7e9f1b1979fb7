"""The C++ tests in api/, and rdma-core's own suite, on roce_IF."""

import gzip
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests import gtest
from tests.e2e.checked_traffic import TRANSPORTS, Connection
from tests.e2e.operating import lone_host
from tests.lab import Host, run_tool, wait_for

SUITE = Path("/usr/share/doc/rdma-core/tests")


# The other transport lacks the feature, or has a case of its own for it.
ONLY = {
    "iwarp": r"Iwarp\.",
    "roce": r"Datagram\.|Isolation\.AThirdQp|BrokenRings\.|Queues\.Overrun"
            r"|Cm\.(ServiceResolution|OptionsReach|PortsConflict|CallsOutOfTurn)"
            r"|Transfer\.(AShortReceive|WithNoReceive|APeerThatIsGone|AQpWorksAgain|Sqd"
            r"|ARequestThatTheQpCannotTake|ABatchThatFails)",
}


def cases_for(transport):
    others = ONLY["roce" if transport == "iwarp" else "iwarp"]
    elsewhere = re.compile(f"Staged|LateEvents|{others}")
    return [case for case in gtest.cases("api-tests") if not elsewhere.match(case)]


@pytest.mark.parametrize("case", cases_for("roce"))
def test_case(hosts, case):
    host = hosts[0]
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    wait_for(lambda: not host.resources(), "the daemon to release what the program left")


@pytest.mark.parametrize("case", [case for case in gtest.cases("api-tests") if "LateEv" in case])
def test_late_events(lab, case):
    """They take a while, and depend on neither the transport nor the way to memory."""
    host = lone_host(lab)
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    assert host.counters()["lost_events"] == 0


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
    assert counters["rx_write_requests"] == counters["sent_pkts"] == 100
    assert counters["shared_page_bytes"] == 2 * 100 * 65536


def unpack_suite(folder):
    shutil.copytree(SUITE, folder / "tests", dirs_exist_ok=True)
    for packed in (folder / "tests").glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder / "tests" / "run_tests.py"


def let_the_write_arrive(folder):
    """The suite reads a WRITE's target as soon as the writer has its completion, which on iWARP
    proves no arrival. This has it wait until the old bytes are gone, and then check the new."""
    path = folder / "tests/rdmacm_utils.py"
    branch = "            if remote_op == 'write':\n"
    wait = "                while b's' in self.cm_res.mr.read(msg_size, 0): pass\n"
    assert path.read_text().count(branch) == 1
    path.write_text(path.read_text().replace(branch, branch + wait))


def run_suite(host, device, *names):
    """Each test's outcome, by name. None may fail."""
    selection = [name.removeprefix("tests.") for name in names]
    runner = unpack_suite(host.lab.dir)
    if getattr(host, "is_iwarp", False):
        let_the_write_arrive(host.lab.dir)
    output = host.start_rdma(sys.executable, runner, "-v", "--dev", device, "--gid", "1",
                             *selection).finish(seconds=600)
    outcome = r"^test\w+ \((tests[\w.]+)\).*?(?:\.\.\. |\n)(ok$|skipped|FAIL|ERROR)"
    return dict(re.findall(outcome, output, re.M | re.S))


def test_rdma_core_suite(hosts):
    results = run_suite(hosts[0], f"roce_{hosts[0].netdev}")
    required = set((Path(__file__).parent / "rxe-passes.txt").read_text().split())
    cm = {name for name in results if ".test_rdmacm." in name}
    # Prefetching needs the ioctl ABI, and the device has no XRC.
    odp = {name for name in results
           if ".test_odp." in name and not re.search("prefetch|xrc|huge", name)}
    assert (len(required), len(cm), len(odp)) == (87, 10, 8)
    assert [name for name in required | cm | odp if results.get(name) != "ok"] == []
