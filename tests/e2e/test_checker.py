"""`verbsctl run --check` and `--require-traffic`, and the process that stays to judge the run."""

import re
import signal

import pytest

from tests.harness import gtest
from tests.harness.applications import UCX_FINDINGS, findings_of, ucx_command
from tests.harness.checked_traffic import TRANSPORTS
from tests.harness.daemon_tools import leased_host, verbsctl
from tests.harness.lab import Host, wait_for

QP = r"QP 0x\w+"
# What the checker is to say of each case of tests/api/checker_test.cc: the kind, call and remedy.
FINDINGS = {
    "ChangedBuffer": rf"buffer.*ibv_post_send: the 100001 bytes.*changed.*{QP}.*first poll",
    "ChangedBufferOfAnUnsignalledRequest": r"buffer.*the 8 bytes.*changed.*IBV_SEND_INLINE",
    "ChangedBufferBeforeThePeersAnswer": r"buffer.*changed",
    "FreedBuffer": rf"buffer.*: free: the 8 bytes.*{QP}.*first poll",
    "UnmappedBuffer": r"buffer.*: munmap: ",
    "DeregisteredBuffer": r"buffer.*ibv_dereg_mr: .*deregistered while a send WR",
    "DeregisteredReceive": rf"receive.*ibv_dereg_mr: .*{QP}.*error state",
    "FreedSharedReceive": r"receive.*: free: .*SRQ 0x",
    "NothingIsSignalled": rf"unsignalled.*ibv_post_send: all 16 slots of {QP}.*IBV_SEND_SIGNALED",
    "LockedMemory": r"memlock.*ibv_reg_mr: .*307200 bytes.*`ulimit -l` allows 1024: .*raise",
    "SmallCq": r"cq.*ibv_post_send: .*6 completions are due at CQ 0x.*for 5 .*give it room",
    "SmallCqOfAnSrq": r"cq.*ibv_post_srq_recv: .*6 completions",
    "CompletionEvent": r"events.*ibv_destroy_cq would never return.*CQ 0x.*ibv_ack_cq_events",
    "AsynchronousEvent": rf"events.*ibv_destroy_qp .*{QP}.*ibv_ack_async_event",
    "CmEvent": r"events.*rdma_destroy_id .*CM ID 0x.*rdma_ack_cm_event",
    "InlineData": rf"capacity.*129 bytes of inline data, and {QP}.*128: .*max_inline_data",
    "GatherList": r"capacity.*ibv_post_send: a WR has 5 SGEs.*max_send_sge",
    "ScatterList": r"capacity.*ibv_post_recv: a WR has 5 SGEs.*max_recv_sge",
    "StaleKey": rf"key.*ibv_post_recv: on {QP}.*is stale: keep the MR",
    "UnknownKey": r"key.*names no MR",
    "KeyOfAnotherRange": r"key.*does not cover",
    "KeyOfAnotherPd": r"key.*another PD",
    "KeyWithoutWriteAccess": r"key.*IBV_ACCESS_LOCAL_WRITE",
    "RkeyAsLkey": r"key.*is an MR's rkey: use its lkey",
    "LkeyAsRkey": rf"key.*{QP}.*use the rkey, not the lkey",
    "MissingAttributes": rf"attributes.*ibv_modify_qp: {QP}: RESET to INIT needs "
                         r"IBV_QP_ACCESS_FLAGS \| IBV_QP_PKEY_INDEX: set",
}
# The checker is the same on both transports, but for what the daemon finds.
ALSO_ON_IWARP = ["ChangedBuffer", "DeregisteredReceive", "NothingIsSignalled", "LkeyAsRkey"]
CASES = gtest.cases("api-tests")


@pytest.fixture(scope="module")
def host(shared_lab):
    yield from leased_host(shared_lab)


def run_case(host, case, *options, status=0):
    output = verbsctl(host, "run", *options, "--", *gtest.command("api-tests", case), status=status)
    gtest.check(output)
    return output


def test_each_case_has_its_finding():
    assert {*re.findall(r"Checked\.(\w+)/", " ".join(CASES))} == {*FINDINGS}


@pytest.mark.parametrize("transport, name", [*(("roce", name) for name in FINDINGS),
                                             *(("iwarp", name) for name in ALSO_ON_IWARP)])
def test_a_misuse_is_found_and_the_correct_program_passes(host, transport, name):
    options = "--check", "--device", f"{transport}_lo"
    output = run_case(host, f"Checker/Checked.{name}/misuse", *options, status=1)
    found = findings_of(output)
    assert found and all(re.match(FINDINGS[name], finding) for finding in found), output
    assert findings_of(run_case(host, f"Checker/Checked.{name}/correct", *options)) == []


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("CheckerSpares.")])
def test_a_correct_program(host, case):
    assert findings_of(run_case(host, case, "--check")) == []


def test_objects_that_are_left_are_listed_and_fail_nothing(host):
    output = run_case(host, "Checker/Checked.SmallCq/correct", "--check")
    assert re.search(r"\[note\] roce_lo: pid \d+ \(api-tests\) left 1 PD, 2 MRs, 2 CQs, 2 QPs\n",
                     output)
    assert "verbsctl" not in verbsctl(host, "run", "--check", "--", "ibv_devinfo")


def test_a_kind_can_be_ignored_and_nothing_is_checked_unasked(host):
    case = "Checker/Checked.ChangedBuffer/misuse"
    assert findings_of(run_case(host, case, "--check", "--ignore", "key,buffer")) == []
    run_case(host, case, "--check", "--ignore", "key", status=1)
    assert "verbsctl" not in run_case(host, case, "--require-traffic")
    assert "the nearest is 'memlock'" in verbsctl(host, "run", "--check", "--ignore", "memlok",
                                                  "true", status=2)


def test_an_injected_access_error_is_no_finding(host):
    output = verbsctl(host, "run", "--check", "--fault", "status=rem_access_err", "--",
                      *gtest.command("api-tests", "Checker/Checked.LkeyAsRkey/correct"), status=1)
    assert "FAILED" in output and findings_of(output) == []


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_require_traffic(host, transport):
    options = "--require-traffic", "--device", f"{transport}_lo"
    run_case(host, "Checker/Checked.InlineData/correct", *options)  # Its WR is unsignalled.
    # This one connects, and posts a receive that is then flushed.
    assert "completed no RDMA work request" in run_case(
        host, "Checker/Checked.DeregisteredReceive/correct", *options, status=1)


def test_the_programs_status_and_signals_pass_through(host):
    verbsctl(host, "run", "--require-traffic", "--", "sh", "-c", "exit 7", status=7)
    verbsctl(host, "run", "--check", "--", "no-such-program", status=127)
    verbsctl(host, "run", "--check", "--", "sh", "-c", "kill -USR2 $$", status=-signal.SIGUSR2)
    for sent, status in ((signal.SIGTERM, 5), (signal.SIGKILL, -signal.SIGKILL)):
        run = host.start(host.lab.verbsctl, "run", "--check", "--", "sh", "-c",
                         "trap 'exit 5' TERM; echo up $$; while :; do sleep 0.05; done")
        run.until_it_says("up")
        run.popen.send_signal(sent)
        child = run.finish(status).split()[1]
        wait_for(lambda: "S" not in host.run("ps", "-o", "state=", "-p", child, status=None)[:1],
                 "the program to end")


def test_a_run_whose_daemon_dies_has_not_passed(lab):
    host = Host(lab)
    run = host.start(lab.verbsctl, "run", "--check", "--", "sh", "-c",
                     "echo up; until [ -e done ]; do sleep 0.02; done")
    run.until_it_says("up")
    host.kill_private_daemon()
    (lab.dir / "done").touch()
    assert "cannot be judged" in run.finish(1)


def check_pair(pair, transport, server_command, client_command=None):
    """Runs both ends under the checker, and returns the kinds and calls of the findings."""
    client, server = pair

    def start(host, command):
        return host.start(host.lab.verbsctl, "run", "--check", "--require-traffic", "--device",
                          f"{transport}_{host.netdev}", "--", *command.split())

    wait_for(lambda: not server.is_listening(), "the last server to go")
    serving = start(server, server_command)
    serving.until(server.is_listening, "listening")
    calling = start(client, (client_command or f"{server_command} {{}}").format(server.ipv4))
    found = set()
    for end in (calling, serving):
        findings = findings_of(end.finish(None))
        assert "no RDMA work request" not in end.output or end is serving
        found |= {re.sub(r"\] .*?\): (\w+).*", r" \1", finding) for finding in findings}
    return found


@pytest.mark.parametrize("command", ["ib_send_lat", "ib_write_bw -q 2 -l 4 -s 64", "ib_read_bw",
                                     "ib_send_bw -c UD", "ib_send_bw --use-srq"])
def test_perftest_gets_no_finding(pair, command):
    assert check_pair(pair, "roce", f"{command} -x 1 -F -n 400") == set()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_rping_and_libfabric_get_no_finding(pair, transport):
    assert check_pair(pair, transport, "rping -s -V -C 20", "rping -c -V -C 20 -a {}") == set()
    for endpoint in ("msg", "rdm"):
        command = f"fi_pingpong -p verbs -c -e {endpoint} -I 20 -S 65536"
        assert check_pair(pair, transport, command) == set()


def test_ucx_gets_only_its_known_finding(pair):
    command = ucx_command()
    assert check_pair(pair, "roce", command, f"{command} {{}} -t tag_bw -s 65536 -n 100 -w 1") \
        <= UCX_FINDINGS
