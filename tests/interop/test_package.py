"""The package and `meson install` in a clean Debian 12 root, and the unit under real systemd.

To save time, VERBSD_PACKAGE may name a package that is already built.
"""

import os
import re
import shlex
import shutil
import socket
from pathlib import Path

import pytest

from tests.harness.containers import PERFTEST
from tests.harness.daemon_tools import stuck_worker
from tests.harness.lab import NOBODY, ROOT, Process, result_rows, start_gated, wait_for
from tests.harness.systems import APT, clean_root, in_root, install, release_source, run

DROP_INS = "/etc/systemd/system/verbsd.service.d"
CONFIG = "etc/verbsd/verbsd.toml"
PERFTEST_AS_NOBODY = shlex.join([*NOBODY, "sh", "-ec", PERFTEST])


@pytest.fixture(scope="module")
def package():
    built = os.environ.get("VERBSD_PACKAGE") or ROOT / run(ROOT / "dev", "package").split()[-1]
    return Path(built)


@pytest.fixture(scope="module")
def released_package():
    source = release_source()
    if not any(source.glob("build/package/verbsd_*.deb")):
        run(source / "dev", "package")
    return next(source.glob("build/package/verbsd_*.deb"))


@pytest.fixture(scope="module")
def with_package(shared_lab, package):
    root = clean_root("bookworm", shared_lab.dir / "with-package")
    shutil.copy(package, root / "verbsd.deb")
    install(root, "/verbsd.deb", "perftest", "iproute2")
    return root


def test_the_package_runs_perftest(with_package):
    assert result_rows(in_root(with_package, PERFTEST_AS_NOBODY))
    files = in_root(with_package, "dpkg -L verbsd")
    for name in ("verbsd.8.gz", "verbsd.toml.5.gz", "verbsctl.1.gz", "completions/verbsctl.bash",
                 "verbsd/alerts.yml", "verbsd/dashboard.json"):
        assert name in files


@pytest.mark.parametrize("edit", ["", "# The operator has edited this.\n"], ids=["as-is", "edited"])
def test_an_upgrade_from_the_release_keeps_the_config_and_a_purge_leaves_nothing(
        lab, released_package, package, edit):
    root = clean_root("bookworm", lab.dir / "upgraded")
    shutil.copy(released_package, root / "old.deb")
    shutil.copy(package, root / "new.deb")
    install(root, "/old.deb", "perftest")
    config = (root / CONFIG).read_text() + edit
    (root / CONFIG).write_text(config)
    # This has no terminal, so a question about the config would fail it, as would a downgrade.
    install(root, "/new.deb")
    assert (root / CONFIG).read_text() == config
    assert [path.name for path in (root / CONFIG).parent.iterdir()] == ["verbsd.toml"]
    assert "(commit " in in_root(root, f"verbsd --check-config /{CONFIG}; verbsd --version")
    assert result_rows(in_root(root, PERFTEST_AS_NOBODY))
    in_root(root, f"{APT} remove verbsd; test -e /{CONFIG}; {APT} purge verbsd")
    assert in_root(root, "find / -xdev -name '*verbs[dc]*' ! -path '/tmp/*'") == ""


def test_meson_install_from_a_clone_that_is_then_removed(lab, package, tmp_path):
    root, clone = clean_root("bookworm", lab.dir / "with-meson"), tmp_path / "clone"
    libraries = shlex.quote(run("dpkg-deb", "--field", package, "Depends").strip())
    in_root(root, f"{APT} update; {APT} satisfy {libraries} perftest iproute2", network=True)
    run("git", "-c", "safe.directory=*", "clone", "--quiet", ROOT, clone)
    run("meson", "setup", "build", "--prefix=/opt/verbsd", "-Ddebug=false", cwd=clone)
    run("meson", "install", "-C", "build", "--destdir", root, cwd=clone, umask=0o022)
    shutil.rmtree(clone)
    assert result_rows(in_root(root, PERFTEST_AS_NOBODY))


def own_cgroups(host):
    """Without systemd on the host, nspawn would take over the cgroups that it starts in."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    cgroups = [Path(place) / host.name for _, place, kind, options, *_ in mounts
               if kind == "cgroup2" or (kind == "cgroup" and "name=systemd" in options)]
    for cgroup in cgroups:
        cgroup.mkdir()
        host.lab.cleanup.callback(run, "find", cgroup, "-depth", "-type", "d", "-delete")
    return cgroups


class Machine:
    """A root that systemd-nspawn boots in a host's network namespace, with a shell on /shell."""

    def __init__(self, host, root):
        self.host, self.root, self.ipv4 = host, root, host.ipv4
        units = root / "etc/systemd/system"
        (units / "shell.socket").write_text("[Socket]\nListenStream=/shell\nAccept=yes\n")
        (units / "shell@.service").write_text(
            "[Service]\nExecStart=-/bin/sh\nStandardInput=socket\n")
        in_root(root, "mkdir -p /etc/systemd/system/sockets.target.wants; rm /usr/sbin/policy-rc.d;"
                "ln -s ../shell.socket /etc/systemd/system/sockets.target.wants/")

        nspawn = ["systemd-nspawn", "--boot", f"--directory={root}", f"--machine={host.name}",
                  "--register=no", "--link-journal=no", "--console=pipe",
                  f"--network-namespace-path=/run/netns/{host.name}",
                  "--capability=CAP_BPF,CAP_IPC_LOCK,CAP_NET_ADMIN", "--system-call-filter=bpf"]
        if not Path("/run/systemd/system").exists():
            joins = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in own_cgroups(host))
            nspawn = ["sh", "-ec", joins + 'exec "$@"', "sh", *nspawn, "--keep-unit"]
        self.init = Process(host.lab, ["unshare", "--mount", *nspawn])
        self.init.until((root / "shell").exists, "booting")
        self.sh("systemctl is-system-running --wait || true")

    def sh(self, script, status=0):
        with socket.socket(socket.AF_UNIX) as shell:
            shell.settimeout(120)
            shell.connect(str(self.root / "shell"))
            shell.sendall(f"(set -e; {script}\n) </dev/null; echo status $?; exit\n".encode())
            output, actual = shell.makefile().read().rsplit("status ", 1)
        assert status in (int(actual), None), f"{script} gave status {actual}{output}"
        return output.strip()

    def unit(self, name):
        return self.sh(f"systemctl show verbsd --value -p {name}")

    def until_restarted(self):
        wait_for(lambda: (self.unit("NRestarts"), self.unit("SubState")) == ("1", "running"),
                 "a restart")

    def journal(self, options=""):
        return self.sh(f"journalctl --sync; journalctl -u verbsd -o cat {options}")

    def daemon_pid(self):
        """Returns the daemon's pid as seen from outside the container."""
        pids = run("ip", "netns", "pids", self.host.name).split()
        return next(int(pid) for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "verbsd\n")

    def configure(self, device, drop_in=None, metrics="9791", status=0):
        (self.root / CONFIG).write_text(f"metrics.listen = {metrics}\n[[device]]\n{device}")
        self.sh(f"rm -f {DROP_INS}/link-*")
        if drop_in:
            self.sh(f"cp /usr/share/verbsd/systemd/link-{drop_in}.conf {DROP_INS}")
        self.sh("systemctl daemon-reload; systemctl reset-failed; systemctl restart verbsd ||"
                "{ journalctl -u verbsd -n 10 -o cat; false; }", status)

    def serve(self, command):
        """Starts an RDMA server as an ordinary member of the group."""
        self.sh("systemctl stop app || true; systemd-run --unit app --collect --uid member "
                f"verbsctl run -- {command}")
        wait_for(lambda: "LISTEN" in self.sh("verbsctl res cm_id; ss -Hltn sport = 18515"), "it")


@pytest.fixture(scope="module")
def ends(shared_lab, with_package):
    """A client with a daemon of its own, and a machine at the other end of its cable."""
    client, server = shared_lab.cabled_hosts(links=("af_packet", "af_packet"))
    client.start_daemon()
    root = shared_lab.dir / "machine"
    run("cp", "-a", with_package, root)
    install(root, "systemd", "systemd-sysv", "rdmacm-utils")
    machine = Machine(server, root)
    machine.sh(f"useradd -G verbsd member; mkdir {DROP_INS}")
    return client, machine


def check_perftest(client, machine, transport="roce"):
    perftest = "ib_write_bw -F -n 200 " + ("-x 1" if transport == "roce" else "-R")
    machine.serve(f"env VERBSD_DEVICES={transport}_wire2 {perftest}")
    calling, release = start_gated(client, "env", f"VERBSD_DEVICES={transport}_wire1",
                                   *perftest.split(), machine.ipv4)
    if "-R" in perftest:
        calling.until_it_says("held at the gate")
        wait_for(lambda: "LISTEN" in machine.sh("verbsctl res cm_id"), "it to listen again")
        release()
    assert result_rows(calling.finish())


def test_the_service_starts_at_boot_and_serves_only_its_group(ends):
    _, machine = ends
    assert machine.unit("ActiveState") == "active" and machine.unit("NRestarts") == "0"
    assert "ok       roce_lo: up" in machine.sh("runuser -u member verbsctl doctor")
    assert "usermod -aG verbsd" in machine.sh("runuser -u nobody verbsctl status", status=1)
    state = "/run/verbsd/sys/class/infiniband/roce_lo/ports/1/state"
    assert machine.sh(f"runuser -u nobody cat {state}") == "4: ACTIVE"


def test_the_units_systemd_exposure_score_is_low(ends):
    score = re.search(r"exposure level .*: ([\d.]+)", ends[1].sh("systemd-analyze security verbsd"))
    print(score[0])
    assert float(score[1]) <= 3.0


@pytest.mark.parametrize("link, drop_in, capabilities", [
    ("socket", None, 0), ("af_xdp", "af_xdp", 0x8000007000), ("af_packet", "af_packet", 0x2000)])
def test_the_service_runs_with_only_its_links_capabilities(ends, link, drop_in, capabilities):
    client, machine = ends
    machine.configure(f'netdev = "wire2"\nlink = "{link}"', drop_in)
    status = Path(f"/proc/{machine.daemon_pid()}/status").read_text()
    assert f"CapEff:\t{capabilities:016x}" in status and "Uid:\t0\t" not in status
    for transport in ("roce", "iwarp"):
        check_perftest(client, machine, transport)


@pytest.mark.parametrize("link, device", [
    ("af_packet", 'netdev = "wire2"\nlink = "af_packet"'),
    ("af_xdp", 'netdev = "wire2"\nlink = "af_xdp"'), ("dpdk", 'port = "net_af_packet0,iface=lo"')])
def test_without_its_drop_in_a_link_names_it(ends, link, device):
    _, machine = ends
    machine.configure(device, status=1)
    drop_in = f"/usr/share/verbsd/systemd/link-{link}.conf"
    assert drop_in in machine.journal("-p err -n 2") and machine.sh(f"ls {drop_in}")


def test_the_restarts_go_on_until_the_cause_has_passed(ends):
    _, machine = ends
    machine.configure('netdev = "wire2"\nlink = "af_packet"', status=1)
    # By default, systemd gives up after five.
    wait_for(lambda: int(machine.unit("NRestarts")) > 7, "restarts")
    (machine.root / CONFIG).write_text('[[device]]\nnetdev = "wire2"')
    wait_for(lambda: machine.unit("SubState") == "running", "the daemon")


def test_the_service_comes_up_before_its_metrics_address(ends):
    _, machine = ends
    machine.configure('netdev = "wire2"', metrics='"192.0.2.99:9791"')
    machine.host.ip("addr add 192.0.2.99/24 dev wire2")
    wait_for(lambda: "192.0.2.99:9791" in machine.sh("ss -Hltn"), "the metrics")
    machine.host.ip("addr del 192.0.2.99/24 dev wire2")
    assert machine.unit("NRestarts") == "0"


def test_the_drop_in_for_dpdk_lets_the_service_make_a_tap(ends):
    _, machine = ends
    machine.host.ip("link add nic0 up type veth peer name nic1")
    # The container copies the host's /dev/net/tun, whatever its mode. This one has udev's mode.
    machine.sh("mount -t tmpfs tmpfs /dev/net; mknod -m 666 /dev/net/tun c 10 200")
    machine.configure('port = "net_af_packet0,iface=nic0"', "dpdk")
    assert re.search("roce_dpdk0 .* dpdk ", machine.sh("verbsctl status"))


@pytest.fixture
def machine(ends):
    ends[1].configure('netdev = "wire2"')
    return ends[1]


def test_the_service_is_restarted_after_a_kill(ends, machine):
    machine.sh("systemctl kill -s KILL verbsd")
    machine.until_restarted()
    check_perftest(*ends)


def test_the_service_is_restarted_when_a_worker_is_stuck(ends, machine):
    with stuck_worker(machine.daemon_pid(), 0):
        wait_for(lambda: "Watchdog timeout" in machine.journal(), "the watchdog", seconds=90)
    assert "worker 0 is stuck" in machine.journal("-p err")
    machine.until_restarted()
    check_perftest(*ends)


def test_a_reload_of_a_bad_file_fails_and_the_daemon_goes_on(machine):
    pid = machine.unit("MainPID")
    machine.sh("""printf '\\n[logging]\\nlevel = "debug"\\n' >>/etc/verbsd/verbsd.toml""")
    machine.sh("systemctl reload verbsd")
    wait_for(lambda: re.search("log_level +debug", machine.sh("verbsctl status")), "the reload")
    machine.sh("echo 'levle = 1' >>/etc/verbsd/verbsd.toml; systemctl reload verbsd", status=1)
    assert "verbsd.toml:6: unknown key" in machine.journal("-p err")
    assert machine.unit("MainPID") == pid and "ready in" not in machine.journal("-p warning")


def test_a_stop_disconnects_the_peer_and_no_private_daemon_stands_in(ends, machine):
    client, _ = ends
    machine.serve(f"rping -s -a {machine.ipv4}")
    before = client.counters()["rdma_recvs"]
    pinging = client.start_rdma("rping", "-c", "-a", machine.ipv4)
    pinging.until(lambda: client.counters()["rdma_recvs"] > before + 10, "pings")
    assert re.search(r"rping +1000 +roce_wire2", machine.sh("verbsctl res qp"))
    machine.sh("systemctl stop verbsd; test ! -e /run/verbsd/control.sock")
    pinging.until_it_says("DISCONNECT EVENT")
    assert "--private" in machine.sh("! verbsctl run -- true")
    assert machine.unit("Result") == "success"


def test_purging_stops_the_service_and_installing_starts_it(machine):
    machine.sh("dpkg --purge verbsd; test ! -e /etc/verbsd; test ! -e /run/verbsd")
    machine.sh("dpkg --install /verbsd.deb; systemctl is-active verbsd")
    assert "roce_lo" in machine.sh("verbsctl status")
