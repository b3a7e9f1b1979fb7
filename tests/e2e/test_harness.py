"""Shows that the harness's own checks, on which every other test relies, can fail."""

import os
import signal

import pytest

from tests.harness.daemon_tools import loopback_host
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import Host, Lab, inject_fault, is_rping_exit_race, run_pair, serve
from tests.harness.stock_tools import rping


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_wrong_data_that_only_the_server_reports(installed, kind):
    """Without -c, the client sends data that the server rejects (except in ibv_srq_pingpong)."""
    command = f"ibv_{kind}_pingpong -g 1 -n 20"
    with pytest.raises(AssertionError, match="said:\ninvalid data in page"), Lab(installed) as lab:
        client, server = serve(lab.cabled_hosts())
        run_pair(server, client, f"{command} -c", f"{command} {server.ipv4}")


def test_a_byte_that_is_corrupted_in_transit(installed):
    with pytest.raises(AssertionError, match="data mismatch!"), Lab(installed) as lab:
        client, server = serve(lab.cabled_hosts(), "--iwarp-crc=off")
        inject_fault([client], "corrupt=100%,opcode=read,nth=2")
        rping(OnIwarp(server), OnIwarp(client), size=1000)


def test_only_rpings_own_race_is_excused():
    good = "ping data: rdma-ping-0: ABC\nclient DISCONNECT EVENT...\n"
    race = "rdma_get_cm_event: Bad file descriptor\n"
    assert is_rping_exit_race(good + race)
    for output in (good, good + race * 2, good + race + "wait for RDMA_WRITE_ADV state 10\n",
                   good + "rdma_get_cm_event: No such device\n"):
        assert not is_rping_exit_race(output)


@pytest.fixture(params=["started", "private"])
def own_lab(installed, request):
    """A lab that the test closes, and the pid and the log of a daemon in it."""
    with Lab(installed) as lab:
        if request.param == "started":
            daemon = loopback_host(lab).daemon
            yield lab, daemon.pid, daemon.log
        else:
            host = Host(lab)
            host.start_rdma("sh", "-c", "echo up; exec sleep 600").until_it_says("up")
            yield lab, host.report("status")["pid"], host.runtime_dir / "verbsd.log"


def test_a_daemon_that_hangs(own_lab, monkeypatch):
    lab, pid, _ = own_lab
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED)
    monkeypatch.setattr("tests.harness.lab.SECONDS_TO_STOP", 0.1)
    with pytest.raises(AssertionError, match="daemon hung"):
        lab.cleanup.close()


def test_a_daemon_that_dies(own_lab):
    lab, pid, _ = own_lab
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(AssertionError, match="daemon gave status -9"):
        lab.cleanup.close()


@pytest.mark.parametrize("report", ["a.cc:1:2: runtime error: signed integer overflow",
                                    "==1==ERROR: AddressSanitizer: heap-use-after-free"],
                         ids=["UBSan", "ASan"])
def test_a_daemon_with_a_sanitizers_report(own_lab, report):
    lab, pid, log = own_lab
    os.kill(pid, signal.SIGTERM)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with log.open("a") as file:
        print(report, file=file)
    with pytest.raises(AssertionError, match=report.split(": ")[1]):
        lab.cleanup.close()


def test_a_daemon_that_cannot_start_though_nobody_looks(installed):
    with pytest.raises(AssertionError, match="daemon gave status 2"), Lab(installed) as lab:
        Host(lab).run(lab.verbsd, "--no-such-flag", status=None)


def test_daemons_that_are_killed_on_purpose(lab):
    loopback_host(lab).daemon.kill()
    host = Host(lab)
    host.start_rdma("sh", "-c", "echo up; exec sleep 600").until_it_says("up")
    host.kill_private_daemon()
