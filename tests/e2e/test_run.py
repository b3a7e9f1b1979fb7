"""`verbsctl run`, the private daemon, and the shim in programs that do not use RDMA."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.harness.daemon_tools import has_daemon
from tests.harness.lab import Host, start_server, wait_for
from tests.harness.raw_client import RawClient


@pytest.mark.parametrize("share_pages", [False, True])
def test_an_unprivileged_server_and_client_share_a_private_daemon(user, share_pages):
    user.share_pages = share_pages
    command = "ibv_rc_pingpong -d roce_lo -g 1 -c".split()
    server = start_server(user, *command)
    assert "1000 iters in" in user.start_rdma(*command, "127.0.0.1").finish()
    assert "1000 iters in" in server.finish()
    counters = user.counters("roce_lo")
    assert counters["rdma_recvs"] == 2000 and counters["local_pkts"] == counters["sent_pkts"]
    assert (counters["shared_page_bytes"] > 0) == share_pages


def test_a_private_daemon_serves_no_other_user_even_in_an_open_directory(user):
    user.runtime_dir.chmod(0o755)
    holder = user.start_rdma("sh", "-c", "echo up; exec cat", stdin=subprocess.PIPE)
    holder.until_it_says("up")
    with pytest.raises(PermissionError):
        RawClient(user, 65533)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "192.0.2.1"])
def test_rping_within_one_host(user, address):
    user.ip("link set spare1 up")
    user.start_rdma("true").finish()
    server = user.start_rdma("rping", "-s", "-a", address, "-C", "3", "-V")
    server.until(lambda: user.resources().get("cm_listeners"), "listening")
    assert "rdma-ping-2" in user.start_rdma("rping", "-c", "-a", address, "-C3", "-Vv").finish()
    server.finish()


def test_racing_runs_start_one_daemon_that_opens_no_port_and_leaves_when_unused(user):
    runs = [user.start_rdma("ibv_devices") for _ in range(4)]
    for run in runs:
        assert "roce_lo" in run.finish() and "roce_spare0" in run.output
    assert (user.runtime_dir / "verbsd.log").read_text().count("ready") == 1
    assert user.run("ss", "-Hanutw0").strip() == ""
    wait_for(lambda: not has_daemon(user), "the private daemon to leave")
    assert not (user.runtime_dir / "control.sock").exists()


def test_the_daemon_waits_for_a_program_that_is_slow_to_open_a_device(user):
    assert "roce_lo" in user.start_rdma("sh", "-c", "sleep 6; ibv_devinfo").finish()


def test_the_device_flag_hides_the_other_devices(user):
    def run(device, *command, status=0):
        return user.run(user.lab.verbsctl, "run", "--device", device, "--", *command, status=status)

    assert run("roce_lo", "ls", "/sys/class/infiniband").split() == ["roce_lo"]
    assert "roce_lo" not in run("roce_spare0", "ibv_devices")
    assert "roce_lo" in run("roce_x", "true", status=1).split("'roce_x'. The daemon serves:")[1]


def test_status_signals_and_preloads_are_the_programs_own(user):
    user.start_rdma("sh", "-c", "exit 7").finish(7)
    user.start_rdma("/no/such/program").finish(127)
    user.start_rdma("sh", "-c", "kill -USR1 $$").finish(-signal.SIGUSR1)
    preloads = user.start_rdma("printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"}).finish()
    assert preloads.strip() == f"libm.so.6:{user.lab.shim}"


def test_with_no_daemon_the_shim_says_so_in_one_line(user):
    output = user.run("env", f"LD_PRELOAD={user.lab.shim}", "ibv_devinfo", status=None)
    ours = [line for line in output.splitlines() if line.startswith("verbsd:")]
    assert len(ours) == 1 and str(user.runtime_dir) in ours[0] and "verbsctl run" in ours[0]


def test_a_program_without_rdma_runs_unchanged_and_in_silence(user):
    script = ("import os, subprocess; os.closerange(3, 1000); "
              "print(subprocess.getoutput('echo a | cat; ls /dev/null'))")
    output = user.run("env", f"LD_PRELOAD={user.lab.shim}", sys.executable, "-c", script)
    assert output == "a\n/dev/null\n"


def test_the_shim_keeps_its_memory_from_another_users_daemon(user):
    user.start_rdma("true").finish()
    user.prefix = []
    user.runtime_dir.parent.chmod(0o1777)
    output = user.run("env", f"LD_PRELOAD={user.lab.shim}", "ibv_devinfo", status=None)
    assert "runs as uid 65534" in output and "hca_id" not in output


def test_the_shim_needs_only_glibc_2_28_and_exports_only_its_wrappers(lab):
    def words(*command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()

    needed = [word for word in words("objdump", "-p", lab.shim) if ".so" in word]
    assert {word.rstrip(":") for word in needed if "verbsd" not in word} == {
        "libc.so.6", "libdl.so.2"}
    libc = next(word for word in words("ldd", lab.shim) if word.endswith("/libc.so.6"))
    exports = [{name.split("@")[0] for name in words("nm", "-Dj", "--defined-only", library)}
               for library in (lab.shim, libc)]
    assert "write" in exports[0] and exports[0] - exports[1] == {
        "__asan_default_options", "IBVERBS_1.1", "ibv_open_device", "IBVERBS_1.16",
        "ibv_query_port_speed"}
    versions = re.findall(r"@GLIBC_2\.(\d+)", " ".join(words("nm", "-Duj", lab.shim)))
    assert max(map(int, versions)) <= 28
    # A program that was linked to the older glob must not get the newer one.
    assert "glob@@GLIBC_2.27" in words("nm", "-Dj", "--defined-only", lab.shim)


def test_a_run_can_name_the_private_daemons_devices(user):
    def run(*words, **options):
        return user.start(user.lab.verbsctl, "run", *words, **options)

    first = run("--name", "mlx5_0", "--name=iwarp_lo=siw0", "sh", "-c", "ibv_devinfo; exec cat",
                stdin=subprocess.PIPE)
    first.until_it_says("siw0")
    assert "mlx5_0" in run("--name", "mlx5_0", "ibv_devices").finish()
    assert "only when this run starts the daemon" in run("--name", "rxe0", "true").finish(1)
    first.popen.stdin.close()
    assert "roce_lo" not in first.finish()
    wait_for(lambda: not has_daemon(user), "the renamed daemon to leave")
    assert "roce_lo" in run("ibv_devices").finish()
    assert "such as rxe0" in run("--name", "../x", "true").finish(2)


def test_the_daemon_and_verbsctl_work_with_their_standard_streams_closed(lab):
    host = Host(lab)
    closed = "sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"
    daemon = host.start(*closed, lab.verbsd, "--netdev", "lo")
    daemon.until((host.runtime_dir / "control.sock").exists, "listening")
    assert {os.readlink(f"/proc/{daemon.pid}/fd/{fd}") for fd in range(3)} == {"/dev/null"}
    host.run(*closed, lab.verbsctl, "run", "--", "sh", "-c", "ibv_devinfo >/dev/null")
