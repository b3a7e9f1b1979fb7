"""When `verbsctl run` may use a private daemon, and whose."""

import subprocess
import sys
import time

import pytest

from tests.harness.daemon_tools import has_daemon, loopback_host, verbsctl
from tests.harness.lab import Host, wait_for


def hold_daemon(host, *options):
    """Starts a job that lists its devices, and then keeps its daemon alive."""
    job = host.start(host.lab.verbsctl, "run", *options, "--", "sh", "-c",
                     "ibv_devices; echo up; exec cat", stdin=subprocess.PIPE)
    job.until_it_says("up")
    return job


def test_a_run_waits_for_the_hosts_daemon_to_come_back(lab):
    host = loopback_host(lab)
    host.daemon.kill()
    job = host.start_rdma(lab.verbsctl, "status", "--json")
    time.sleep(0.5)  # So that it finds no daemon at first.
    host.start_daemon()
    assert f'"pid": {host.daemon.pid}' in job.finish()


def test_a_run_fails_while_the_hosts_daemon_is_down_unless_it_asks_for_a_private_one(lab):
    host = loopback_host(lab)
    host.stop_daemon()
    assert "verbsctl run --private" in host.start_rdma("true").finish(1)
    assert "roce_lo" in hold_daemon(host, "--private").output
    assert "private" in verbsctl(host, "doctor", status=None)
    # The private daemon neither stands in for the host's nor keeps it from starting.
    assert "hca_id" not in host.run("env", f"LD_PRELOAD={lab.shim}", "ibv_devinfo", status=None)
    host.start_daemon()
    assert f'"pid": {host.daemon.pid}' in host.start_rdma(lab.verbsctl, "status", "--json").finish()


# systemd leaves /run/verbsd empty. A plain run must then not use the user's private daemon.
WITH_AN_EMPTY_SYSTEM_DIRECTORY = """
mount -t tmpfs tmpfs /run && mkdir /run/verbsd /run/user && chown 65534 /run/user
unset VERBSD_RUNTIME_DIR
as_user="setpriv --reuid=65534 --regid=65534 --clear-groups env XDG_RUNTIME_DIR=/run/user LAB={dir}"
$as_user {verbsctl} run --private -- ibv_devices
$as_user {verbsctl} run -- true
"""


def test_the_system_runtime_directory_means_that_the_host_has_a_daemon(lab):
    script = WITH_AN_EMPTY_SYSTEM_DIRECTORY.format(verbsctl=lab.verbsctl, dir=lab.dir)
    output = Host(lab).run("unshare", "--mount", "sh", "-c", script, status=1)
    assert "roce_lo" in output and "does not answer in /run/verbsd" in output


@pytest.mark.parametrize("at_once", [False, True])
def test_each_network_namespace_gets_a_daemon_with_its_own_interfaces(user, at_once):
    other = Host(user.lab)
    other.ip("link add other0 type veth peer name other1")
    other.configure("other0", 2)
    other.runtime_dir, other.prefix = user.runtime_dir, user.prefix
    if not at_once:
        hold_daemon(user)
    jobs = [(host, host.start_rdma("ibv_devices")) for host in (user, other) * 3]
    for host, job in jobs:
        assert set(job.finish().split()) & {"roce_spare0", "roce_other0"} == {f"roce_{host.netdev}"}
    hold_daemon(other)
    assert "roce_other0" in verbsctl(other, "status")


DAEMONIZE = """
import os, sys
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(3, 1024)
sys.stdin.read()
os.system("ibv_devices")
"""


def test_a_private_daemon_lives_as_long_as_a_descendant_of_the_run(user):
    """With --name, a daemon that is unused exits at once."""
    job = user.start(user.lab.verbsctl, "run", "--name", "mine0", "--", sys.executable, "-c",
                     DAEMONIZE, stdin=subprocess.PIPE)
    job.finish()
    assert "mine0" in verbsctl(user, "status")
    job.popen.stdin.close()
    wait_for(lambda: not has_daemon(user), "the daemon to exit")
    assert "mine0" in job.output


def test_devices_come_and_go_with_their_interfaces(user):
    def until_it_serves(*netdevs):
        names = {f"{transport}_{netdev}" for transport in ("roce", "iwarp") for netdev in netdevs}
        wait_for(lambda: set(user.report("status")["devices"]) == names, f"{netdevs} alone")

    hold_daemon(user)
    for netdev in ("passing0", "passing1", "passing0"):
        user.ip(f"link add {netdev} type veth peer name other0")
        user.ip(f"addr add 198.51.100.1/24 dev {netdev}")
        until_it_serves("lo", "spare0", netdev)
        user.ip(f"link del {netdev}")
        until_it_serves("lo", "spare0")
    assert not list(user.runtime_dir.rglob("*passing*"))


def test_a_program_learns_that_its_device_has_gone_with_the_interface(user):
    hold_daemon(user)
    watchers = [user.start_rdma("stdbuf", "-oL", "ibv_asyncwatch", "-d", device)
                for device in ("roce_spare0", "roce_lo")]
    for watcher in watchers:
        watcher.until_it_says("async event FD")
    server = user.start_rdma("rping", "-s", "-a", user.ipv4)
    server.until(lambda: user.resources().get("cm_listeners"), "listening")

    user.ip("link del spare0")
    watchers[0].until_it_says("IBV_EVENT_DEVICE_FATAL")
    server.until_it_says("device removal")
    assert watchers[1].running and "IBV_EVENT" not in watchers[1].output
