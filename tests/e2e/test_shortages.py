"""A daemon that is short of something says what, lives on, and recovers when the cause goes."""

import contextlib
import errno
import fcntl
import os
import re
import resource
import signal
import socket
import subprocess

import pytest

from tests.harness.daemon_tools import loopback_host, start_script, status_kib, verbsctl
from tests.harness.lab import MIB, NOBODY, Host, adopted_daemons, run_tool, wait_for
from tests.harness.raw_client import RawClient


def unlimited(name):
    return f"--set=limits.per_user.{name}=unlimited"


@contextlib.contextmanager
def limit_lowered(host, which, to):
    before = resource.prlimit(host.daemon.pid, which)
    resource.prlimit(host.daemon.pid, which, (to, before[1]))
    try:
        yield
    finally:
        resource.prlimit(host.daemon.pid, which, before)


def log_lines(host, count):
    """Has a daemon at the level debug log that many refused commands."""
    with RawClient(host) as raw:
        assert raw.open_device() == 0
        for _ in range(count):
            assert raw.uverbs(200) == errno.EOPNOTSUPP


def moves_data(host):
    return "iters in" in run_tool(host, host, "ibv_rc_pingpong -d roce_lo -g 1 -n 10")


@pytest.mark.parametrize("user", [[], NOBODY], ids=["own pipe", "another user's pipe"])
def test_a_full_log_pipe_loses_lines_and_stops_nothing(lab, user):
    host, fifo = Host(lab), lab.dir / "log"
    host.runtime_dir.mkdir()
    os.chown(host.runtime_dir, 65534 if user else 0, 0)
    os.mkfifo(fifo, 0o600)
    with open(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as reader:
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 8192)
        host.daemon = host.start("sh", "-c", f'exec "$@" 2>{fifo}', "sh", *user, lab.verbsd,
                                 "--netdev=lo", "--log-level=debug")
        log = bytearray()

        def logged(pattern):
            log.extend(reader.read() or b"")
            return re.findall(pattern, log.decode())

        host.daemon.until(lambda: logged("ready"), "being ready")
        log_lines(host, 500)
        lost = host.report("status")["log_lines_lost"]
        assert lost and f"{lost} lines were lost" in verbsctl(host, "doctor")
        wait_for(lambda: sum(map(int, logged(r"(\d+) lines of this log were lost"))) == lost,
                 "the log to account for them")
        assert len(logged("an unknown command")) == 500 - lost


def test_a_log_file_at_the_limit_on_size_loses_lines_and_stops_nothing(lab):
    host = loopback_host(lab, "--log-level=debug")
    with limit_lowered(host, resource.RLIMIT_FSIZE, MIB // 4):
        log_lines(host, 4000)
    host.daemon.until_it_says("lines of this log were lost: File too large")


def small_runtime_dir(host):
    """Gives the host a file system of its own, and returns a function that fills it."""
    host.runtime_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,mode=755", "none", host.runtime_dir],
                   check=True)
    host.lab.cleanup.callback(subprocess.run, ["umount", "--lazy", host.runtime_dir], check=True)

    def fill():
        with pytest.raises(OSError, match="No space"):
            (host.runtime_dir / "filler").write_bytes(bytes(17 * MIB))
        return host.runtime_dir / "filler"
    return fill


def test_the_sysfs_tree_catches_up_when_a_full_runtime_directory_has_room(lab):
    host, _ = lab.cabled_hosts()
    fill = small_runtime_dir(host)
    host.start_daemon("--netdev=lo", "--netdev=late", "--set=metrics.lifespan=20ms")
    filler = fill()
    host.ip("addr add 192.0.2.77/24 dev wire1")
    host.ip("link add late type veth peer name late1")
    host.daemon.until_it_says("iwarp_late: its sysfs files are out of date")
    wait_for(lambda: host.counters()["sysfs_errors"] > 2, "further attempts")
    assert len(re.findall("roce_wire1: .*No space left on device", host.daemon.output)) == 1
    assert moves_data(host)

    filler.unlink()
    for device in "roce_wire1", "roce_late":
        host.daemon.until_it_says(f"{device}: its sysfs files are up to date again")
    shown = host.start_rdma("ibv_devinfo", "-v").finish()
    assert "192.0.2.77" in shown and "roce_late" in shown


def test_no_daemon_starts_in_a_full_runtime_directory(lab):
    host = Host(lab)
    small_runtime_dir(host)()
    assert "No space left on device" in host.run(lab.verbsd, "--netdev=lo", status=1)
    assert "its file system is full" in host.start_rdma("true").finish(1)
    assert {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            for pid in list(adopted_daemons())} == {1}


@pytest.mark.parametrize("free", range(6))
def test_running_out_of_descriptors_at_any_step_of_opening_a_device(lab, free):
    host = loopback_host(lab, "--set=metrics.lifespan=1h", unlimited("descriptors"))
    # The control thread has started once it replies, and closes its end before this one ends.
    with RawClient(host) as raw:
        assert raw.open_device() == 0
        raw.socket.shutdown(socket.SHUT_WR)
        assert not raw.socket.recv(1)
    limit = host.descriptors() + free
    reason = f"the daemon's limit on file descriptors (ulimit -n) is {limit}"
    with limit_lowered(host, resource.RLIMIT_NOFILE, limit):
        assert reason in host.run("env", f"LD_PRELOAD={lab.shim}", "ibv_devinfo", status=None)
        if free < 2:
            assert reason in host.start_rdma("true").finish(1)
    status = host.report("status")
    assert status["shortages"] > 0 and status["bad_requests"] == 0
    assert reason in host.daemon.output and moves_data(host)


def test_a_client_waits_while_there_is_no_descriptor_even_to_turn_it_away(lab):
    host = loopback_host(lab)
    with limit_lowered(host, resource.RLIMIT_NOFILE, 3):
        status = host.start(lab.verbsctl, "status")
        host.daemon.until_it_says("a new client was refused")
    status.finish()


def largest_cqs(host):
    """Returns how many CQs of 4 MiB a program could create, and all that it printed."""
    program = start_script(host, "exhaust_resources.py", "--most=200", "ring_memory")
    program.until_it_says("}")
    program.stop()
    return int(re.search(r'"ring_memory": \[(\d+)', program.output)[1]), program.output


def test_rings_fit_within_a_limit_on_file_size(lab):
    host = loopback_host(lab)
    with limit_lowered(host, resource.RLIMIT_FSIZE, 10 * MIB):
        assert moves_data(host)
        count, output = largest_cqs(host)
        assert count == 2 and "limit on file size (ulimit -f) of 10485760 bytes" in output
        assert "file size (ulimit -f) is 10240 KiB" in verbsctl(host, "debug", status=1)
    assert largest_cqs(host)[0] == 200


def test_a_program_with_no_room_for_a_file_is_told_and_not_killed(lab):
    host = loopback_host(lab)
    assert "(ulimit -f)" in host.start_rdma("prlimit", "--fsize=2048", "ibv_devinfo").finish(None)


def test_rings_fit_within_a_limit_on_address_space(lab):
    host = loopback_host(lab, unlimited("ring_memory"))
    assert moves_data(host)
    with limit_lowered(host, resource.RLIMIT_AS, status_kib(host, "VmSize") * 1024 + 100 * MIB):
        count, output = largest_cqs(host)
        assert 8 < count < 25 and "limit on address space (ulimit -v)" in output
        assert moves_data(host)
    assert largest_cqs(host)[0] == 200


def test_an_mr_with_no_address_space_does_without_shared_pages(lab):
    host = loopback_host(lab, unlimited("ring_memory"), unlimited("shared_memory"))
    host.share_pages = True
    assert moves_data(host)
    with limit_lowered(host, resource.RLIMIT_AS, status_kib(host, "VmSize") * 1024 + 32 * MIB):
        assert "iters in" in run_tool(host, host, f"ibv_rc_pingpong -g1 -n1 -r1 -s{20 * MIB}")
    assert "an MR does without shared pages" in host.daemon.output


def test_a_daemon_with_too_few_descriptors_to_start_says_so(lab):
    host = Host(lab)
    assert "(ulimit -n) is 8" in host.run("prlimit", "--nofile=8", lab.verbsd, "--netdev=lo",
                                          status=1)


def test_an_absurd_config_file_changes_nothing(lab):
    config = lab.dir / "verbsd.toml"
    config.write_text("")
    host = loopback_host(lab, "--config", config)
    config.write_text("a" + ".a" * 100_000 + " = 1")
    assert "verbsd.toml:1: too many" in host.run(lab.verbsd, "--check-config", config, status=2)
    host.daemon.popen.send_signal(signal.SIGHUP)
    host.daemon.until_it_says("the running settings stay")

    config.unlink()
    os.mkfifo(config)
    host.daemon.popen.send_signal(signal.SIGHUP)
    host.daemon.until_it_says("it is a pipe")
    assert not host.report("status")["last_reload_succeeded"]
