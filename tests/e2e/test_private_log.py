"""The log of a daemon that verbsctl starts: its level, its times and its size."""

import os
import re
import signal
import subprocess

from tests.harness.daemon_tools import has_daemon, loopback_host, verbsctl
from tests.harness.lab import NOBODY, Host, adopted_daemons, wait_for

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d"
MAX_SIZE = 4 << 20
# The daemon refuses this, and logs that at the debug level.
CAUSE_DEBUG_LINE = "sh", "-c", "! rdma dev set roce_lo name other0"


def hold(host, *options):
    job = host.start(host.lab.verbsctl, "run", *options, "--", "sh", "-c", "echo up; exec cat",
                     stdin=subprocess.PIPE)
    job.until_it_says("up\n")
    return job


def release(job):
    job.popen.stdin.close()
    return job.finish()


def level(host):
    return host.report("status")["log_level"]


def log(host, suffix=""):
    return (host.runtime_dir / f"verbsd.log{suffix}").read_text()


def stop_daemon(host):
    os.kill(host.report("status")["pid"], signal.SIGTERM)
    wait_for(lambda: not has_daemon(host), "the daemon to stop")


def test_a_level_applies_from_the_daemons_start_and_not_to_the_next_run(user):
    job = hold(user, "--log-level", "error")
    assert (level(user), release(job), log(user)) == ("error", "up\n", "")
    verbsctl(user, "run", "--log-level", "DEBUG", *CAUSE_DEBUG_LINE)
    lines = log(user).count("verbsd: debug: ")
    verbsctl(user, "run", *CAUSE_DEBUG_LINE)
    assert level(user) == "info" and log(user).count("verbsd: debug: ") <= lines != 0


def test_the_most_verbose_of_the_current_runs_decides(user):
    hold(user)
    verbose = hold(user, "--log-level", "debug")
    assert verbsctl(user, "run", "true") == "" and level(user) == "debug"
    assert "logs at debug while another" in verbsctl(user, "run", "--log-level", "error", "true")
    assert release(verbose) == "up\n"
    wait_for(lambda: level(user) == "info", "the level to go back")


def test_the_hosts_daemon_keeps_its_level_and_its_format(lab):
    host = loopback_host(lab)
    assert "does not reach the host's daemon, which logs at info" in verbsctl(
        host, "run", "--log-level", "debug", "sh", "-c", "exit 7", status=7)
    assert verbsctl(host, "run", "--log-level", "info", "true") == "" and level(host) == "info"
    assert "warning" in verbsctl(host, "run", "--log-level", "loud", "true", status=2)
    assert re.fullmatch(r"(verbsd: .*\n)+", host.daemon.output)


def test_each_line_has_a_time(user):
    verbsctl(user, "run", "--log-level", "debug", *CAUSE_DEBUG_LINE)
    assert re.fullmatch(rf"({TIME} verbsd: .*\n)+", log(user)) and "verbsd: debug: " in log(user)


def test_each_line_of_a_labs_daemon_has_a_time(lab):
    output = verbsctl(Host(lab), "lab", "--hosts", "1", "cat", "/run/verbsd-lab/host1/verbsd.log",
                      user=NOBODY)
    assert re.fullmatch(rf"({TIME} verbsd: .*\n)+", output)


def test_a_new_daemon_keeps_only_the_log_of_the_last(user):
    logs = []
    for _ in range(3):
        hold(user)
        stop_daemon(user)
        logs.append(log(user))
    assert log(user).count("ready") == 1 and log(user, ".1") == logs[1]
    assert len(list(user.runtime_dir.glob("verbsd.log*"))) == 2


def test_a_daemon_that_cannot_start_does_not_displace_the_last_ones_log(user):
    hold(user)
    stop_daemon(user)
    last, others = log(user), set(adopted_daemons())
    output = user.run("prlimit", "--nofile=32", user.lab.verbsctl, "run", "true", status=1)
    for failed in set(adopted_daemons()) - others:
        os.waitpid(failed, 0)  # Or the harness would fail the test for its status.
    assert f"{user.runtime_dir}: verbsd: error: the limit" in output and log(user, ".1") == last


def test_a_daemon_that_stays_rotates_a_full_log_and_one_that_loses_the_race_does_not(user):
    hold(user, "--log-level", "debug")
    path = user.runtime_dir / "verbsd.log"
    os.truncate(path, MAX_SIZE)
    user.run("sh", "-c", 'VERBSD_LOGS_TO_FILE=1 "$0" --private 2>>"$1"', user.lab.verbsd,
             path)
    assert path.stat().st_size == MAX_SIZE
    verbsctl(user, "run", *CAUSE_DEBUG_LINE)
    assert "ready" in log(user, ".1") and re.fullmatch(rf"({TIME} verbsd: debug: .*\n)+", log(user))


def test_the_log_is_not_written_through_a_symbolic_link(user):
    target, path = user.runtime_dir / "target", user.runtime_dir / "verbsd.log"
    user.run("sh", "-c", 'echo kept >"$0"', target)
    path.symlink_to(target)
    assert f"opening {path}" in verbsctl(user, "run", "true", status=1)
    path.unlink()
    hold(user, "--log-level", "debug")
    path.unlink()
    path.symlink_to(target)
    verbsctl(user, "run", *CAUSE_DEBUG_LINE)
    assert target.read_text() == "kept\n"
