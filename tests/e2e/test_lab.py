"""`verbsctl lab`, for a user with no root."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness import guide
from tests.harness.lab import NOBODY, Host, wait_for

# The server has the lab's only TCP listener, and the client waits for that.
PINGPONG = """verbsctl lab exec 1 -- ibv_rc_pingpong -g 1 -c -n 50 &
until verbsctl lab exec 1 -- ss -Hltn | grep -q .; do sleep 0.02; done
verbsctl lab exec 2 {} -- ibv_rc_pingpong -g 1 -c -n 50 host1 && wait $!"""


@pytest.fixture
def host(lab):
    host = Host(lab)
    host.prefix = NOBODY
    return host


def start_lab(host, script, *options, count=2):
    return host.start(host.lab.verbsctl, "lab", "--hosts", count, *options, "--",
                      "sh", "-ec", script)


def test_each_host_has_its_address_name_and_daemon(host):
    script = ("for host in 1 host2 192.0.2.3; do verbsctl lab exec $host -- sh -c "
              "'echo $(id -u) $PWD $(hostname) $(hostname -i) $(ls /sys/class/net) "
              "$(ip -4 -br addr show eth0 | grep -o 192.*) $(ibv_devices | grep -o [a-z]*_eth0)'; "
              "done")
    assert start_lab(host, script, count=3).finish().splitlines() == [
        f"65534 {host.lab.dir} host{n} 192.0.2.{n} eth0 lo 192.0.2.{n}/24 roce_eth0 iwarp_eth0"
        for n in (1, 2, 3)]


def test_exec_is_a_remote_shell_when_it_has_no_dashes(host):
    script = ("verbsctl lab exec 2 'A=\"x y\";' echo '$A' '$(hostname)'; "
              "verbsctl lab exec 2 -- echo '$A' --help; "
              "echo in | verbsctl lab exec 1 verbsctl lab exec 2 cat; "
              "verbsctl lab exec 1 exit 9")
    assert start_lab(host, script).finish(9) == "x y host2\n$A --help\nin\n"


def test_a_launcher_may_give_its_own_environment_to_a_hosts_programs(host):
    """MPICH's mpiexec does. The lab's own place has a private daemon, which must stay apart."""
    script = ("for run in run 'lab exec 2'; do verbsctl $run -- "
              "env VERBSD_RUNTIME_DIR=$VERBSD_RUNTIME_DIR ibv_devices; done")
    output = start_lab(host, script).finish()
    assert re.findall(r"roce_(?:lo|eth0)", output) == ["roce_lo", "roce_eth0"], output


def test_the_labs_options_cover_every_host(host):
    script = (PINGPONG.format("") +
              "\nfor i in 1 2; do verbsctl lab exec $i verbsctl fault list; done")
    output = start_lab(host, script, "--fault", "drop=10%,seed=7", "--check",
                       "--require-traffic").finish()
    rows = [line.split() for line in output.splitlines() if "drop=" in line]
    assert [(int(row[3]) > 0, row[4]) for row in rows] == [(True, "7"), (True, "8")]
    assert "no RDMA work request" in start_lab(host, "true", "--require-traffic").finish(1)
    assert "[memlock] roce_eth0" in start_lab(host, "ulimit -l 0\n" + PINGPONG.format(""),
                                              "--check").finish(1)


def test_exec_takes_the_options_of_run(host):
    script = PINGPONG.format("--fault status=retry_exc_err,nth=3")
    assert "retry counter exceeded" in start_lab(host, script).finish(1)


def test_root_keeps_its_access_to_other_users_files(lab):
    secret = lab.dir / "secret"
    secret.touch(0o600)
    os.chown(secret, 65533, 65533)
    assert start_lab(Host(lab), "verbsctl lab exec 1 -- cat secret; id -u").finish() == "0\n"


@pytest.mark.parametrize("end", [None, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_behind(host, end):
    def traces():
        files = [{*Path(top).glob("*verbsd*")} for top in ("/tmp", "/run", "/dev/shm")]
        return files, host.ip("link"), Path("/proc/self/mountinfo").read_text()

    def is_alive(namespace):
        return re.search(rf"^ *{namespace} [^Z]", subprocess.getoutput("ps -eo pidns,state"), re.M)

    before = traces()
    run = start_lab(host, "verbsctl lab exec 1 -- setsid sleep 600 & touch $TMPDIR/verbsd-left; "
                    "touch /dev/shm/verbsd-left; readlink /proc/self/ns/pid; "
                    "until [ -e done ]; do sleep 0.02; done")
    run.until_it_says("pid:")
    namespace = run.output.strip("pid:[]\n")
    assert is_alive(namespace)
    run.popen.send_signal(end) if end else (host.lab.dir / "done").touch()
    run.finish({None: 0, signal.SIGTERM: 128 + signal.SIGTERM, signal.SIGKILL: -9}[end])
    wait_for(lambda: not is_alive(namespace), "the lab's processes to end")
    assert traces() == before


def test_mistakes_are_explained(host):
    verbsctl = host.lab.verbsctl
    assert "not in a lab" in host.run(verbsctl, "lab", "exec", "1", "--", "true", status=1)
    assert "from 1 to 64" in start_lab(host, "true", count=65).finish(2)
    assert "hosts are 1 to 2" in start_lab(host, "verbsctl lab exec 3 -- true").finish(2)
    assert "host1 would not start: verbsd: " in start_lab(host, "true", "--set", "no=1").finish(1)


def test_an_option_that_cannot_reach_a_daemon_is_not_dropped_in_silence(lab):
    host, warning = Host(lab), "of an enclosing command do not reach"
    assert warning in host.run(lab.verbsctl, "run", "--check", "--", lab.verbsctl, "lab", "--hosts",
                               "1", "--", "true")
    assert warning in start_lab(host, "verbsctl run -- true", "--check").finish()
    assert start_lab(host, "verbsctl lab exec 1 -- verbsctl run -- true", "--check").finish() == ""


def test_where_user_namespaces_are_forbidden_it_names_the_setting(host):
    script = 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$0" lab --hosts 2 -- true'
    output = host.run("unshare", "--map-root-user", "sh", "-c", script, host.lab.verbsctl, status=1)
    assert "a lab needs user namespaces" in output and "user.max_user_namespaces" in output


def test_the_guide(lab):
    assert guide.follow(lab, lambda block: "mpirun" not in block) >= 8
