"""Test hosts: network namespaces, the links between them, and the processes in them."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.harness import counter_coverage

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("VERBSD_BUILD", "build")
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
MIB = 1 << 20
FAMILIES = ["ipv4", "ipv6"]
TIMEOUT = 120
SECONDS_TO_STOP = 10
# These apply unless a test sets its own. When unset, the daemon keeps its defaults.
LINK = os.environ.get("VERBSD_TEST_LINK")
WORKERS = os.environ.get("VERBSD_TEST_WORKERS")
SHARED_LINKS = ["af_packet", "af_xdp", "socket"]  # These share a netdev with the kernel.
# (share pages, daemon options) for each memory access method. One also tests a second worker.
MEMORY_SETUPS = {"descriptor": (False, []), "shared-pages": (True, ["--workers", "2"])}
# Each tool checks data at one end only, and the pingpongs exit with 0 even if it is wrong.
WRONG_DATA = r"invalid data in page|data mismatch!|data verification failed|content is corrupted"
SANITIZER_REPORT = r"(WARNING|ERROR): \w+Sanitizer|runtime error:"
PR_SET_CHILD_SUBREAPER = 36

_serial = itertools.count()


def wait_for(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def result_rows(output):
    """Returns the rows of numbers in perftest's table."""
    # This goes to standard error, so it can land within a row.
    output = re.sub(r"Correlation coefficient r\^2: .*\n", "", output)
    rows = [line.split() for line in output.splitlines()]
    return [[float(word) for word in row] for row in rows
            if len(row) >= 5 and all(re.fullmatch(r"[\d.]+|inf|-?nan", word) for word in row)]


def is_rping_exit_race(output):
    """Whether the output is a good run's, plus the error from a race in rping 44: at exit it closes
    the channel that its event thread still uses. interop/test_rxe.py shows this on rxe."""
    race = "rdma_get_cm_event: Bad file descriptor\n"
    # These go to standard error, so they can land within a line of data.
    usual = r"(client|server) DISCONNECT EVENT\.\.\.\n|wait for RDMA_READ_ADV state 10\n"
    rest = re.sub(usual, "", output.replace(race, "", 1))
    return race in output and bool(
        re.fullmatch(r"((server )?ping data: rdma-ping-\d+: [A-z]*\n)*", rest))


class Process:
    """A command whose output goes to a file, so that it can be read while it runs."""

    daemons = []  # Those of every lab that is open.

    def __init__(self, lab, command, env=None, stdin=subprocess.DEVNULL):
        self.command = [str(word) for word in command]
        self.log = lab.dir / f"output-{next(_serial)}"
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("VERBSD_", "XDG_RUN"))}
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(self.command, env=clean | (env or {}), cwd=lab.dir,
                                          stdin=stdin, stdout=log, stderr=subprocess.STDOUT)
        self.pid = self.popen.pid
        self.is_stopped = False
        self.is_daemon = str(lab.verbsd) in self.command
        self.expected_status = 0
        self.lab, self.runtime_dir = lab, (env or {}).get("VERBSD_RUNTIME_DIR")
        if self.is_daemon:
            Process.daemons.append(self)
            lab.cleanup.callback(Process.daemons.remove, self)
        lab.cleanup.callback(self.stop)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def until(self, condition, what, seconds=30):
        wait_for(lambda: condition() or not self.running, what, seconds)
        assert condition(), f"{self.command} ended before {what}:\n{self.output}"

    def until_it_says(self, text):
        self.until(lambda: text in self.output, f"saying '{text}'")

    def finish(self, status=0, seconds=TIMEOUT):
        """Waits, checks the exit status unless that is None, and returns the output."""
        if status is not None:
            self.expected_status = status
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        actual, command = self.popen.returncode, " ".join(self.command)
        if actual == 255 and "rping" in self.command and is_rping_exit_race(self.output):
            actual = 0
        assert actual is not None and status in (actual, None), \
            f"{command} gave status {actual}:\n{self.output[-3000:]}"
        self.assert_never_prints(WRONG_DATA)
        return self.output

    def assert_never_prints(self, pattern):
        output = self.output
        found = re.search(pattern, output)
        assert not found, f"{' '.join(self.command)} said:\n{output[found.start():][:8000]}"

    def record_counters(self):
        if self.is_daemon and self.runtime_dir and self.running:
            counter_coverage.read_daemon(self.lab.verbsctl, self.runtime_dir, SECONDS_TO_STOP)

    def kill(self):
        """Kills the process on purpose. A daemon that is killed in any other way fails the test."""
        self.record_counters()
        self.popen.kill()
        self.finish(-signal.SIGKILL)

    def stop(self):
        """Sends SIGTERM. A daemon must then exit with 0, or the status given to `finish`."""
        if self.is_stopped:
            return
        self.is_stopped, hung = True, False
        self.record_counters()
        self.popen.terminate()
        try:
            self.popen.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            hung = True
            self.popen.kill()
            self.popen.wait()
        self.assert_never_prints(f"{SANITIZER_REPORT}|{WRONG_DATA}")
        if self.is_daemon:
            assert not hung, f"the daemon hung as it stopped:\n{self.output[-3000:]}"
            assert self.popen.returncode == self.expected_status, \
                f"the daemon gave status {self.popen.returncode}:\n{self.output[-3000:]}"


def adopted_daemons():
    """Yields the pids of the private daemons. `verbsctl run` starts each in a new session."""
    for children in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for pid in map(int, children.read_text().split()):
                if (Path(f"/proc/{pid}/comm").read_bytes() == b"verbsd\n"
                        and os.getsid(pid) != os.getsid(0)):
                    yield pid


def environment_of(pid):
    """Returns the process's environment, which is empty once it has begun to exit."""
    with contextlib.suppress(ProcessLookupError):
        return Path(f"/proc/{pid}/environ").read_text(errors="replace")
    return ""


class Host:
    def __init__(self, lab, cpu=None, link=None):
        self.lab = lab
        self.link = link or LINK
        self.name = f"verbsd-{os.getpid()}-{next(_serial)}"
        self.runtime_dir = lab.run_dir / self.name
        self.prefix = [] if cpu is None else ["taskset", "-c", str(cpu)]
        self.share_pages = False
        self.daemon = self.netdev = self.ipv4 = self.ipv6 = self.dpdk_port = None
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        lab.cleanup.callback(subprocess.run, ["ip", "netns", "del", self.name], check=True)
        self.ip("link set lo up")

    def ip(self, words):
        return subprocess.check_output(["ip", "-n", self.name, *words.split()], text=True)

    def configure(self, netdev, number, mtu=1500, subnet="192.0.2"):
        """Brings the netdev up with addresses. GID 1 is then the IPv4 one, and GID 2 the IPv6."""
        self.netdev, self.ipv4, self.ipv6 = netdev, f"{subnet}.{number}", f"fd00::{number}"
        self.run("sh", "-c", f"echo 0 >/proc/sys/net/ipv6/conf/{netdev}/accept_dad")
        self.ip(f"addr add {self.ipv4}/24 dev {netdev}")
        self.ip(f"addr add {self.ipv6}/64 dev {netdev}")
        self.ip(f"link set {netdev} mtu {mtu} up")

    def add_veth(self, netdev, other, other_netdev, options=""):
        # If both ends had one index, the kernel would take up to a second to act on their carrier.
        # Open MPI 5 needs an index to fit in 16 bits.
        index = 1000 + 2 * (next(_serial) % 15_000)
        self.ip(f"link add {netdev} index {index} {options} type veth "
                f"peer name {other_netdev} index {index + 1} {options} netns {other.name}")

    def plug(self, netdev, other, other_netdev, mtu=1500):
        """Joins the host to another by veth. On the dpdk link, `netdev` is a TAP, and the NIC is
        DPDK's af_packet driver on a veth whose input is hidden from the kernel's stack."""
        nic = f"nic-{netdev}" if self.link == "dpdk" else netdev
        self.add_veth(nic, other, other_netdev)
        if self.link == "dpdk":
            self.give_to_dpdk(nic, netdev, mtu)
            other.run("ethtool", "-K", other_netdev, "tx", "off")

    def give_to_dpdk(self, nic, netdev, mtu):
        self.ip(f"link set {nic} addrgenmode none")
        self.ip(f"link set {nic} mtu {mtu} up")
        self.run("nft", f"add table netdev owned; add chain netdev owned {netdev} "
                 f'{{ type filter hook ingress device "{nic}" priority 0; policy drop; }}')
        self.ip(f"tuntap add {netdev} mode tap user 0")
        self.dpdk_port = f"net_af_packet0,iface={nic}"

    @property
    def mac(self):
        return json.loads(self.ip(f"-j link show {self.netdev}"))[0]["address"]

    @contextlib.contextmanager
    def entered(self):
        """Enters the host's network namespace, so that new sockets belong to the host."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/self/ns/net") as home, open(f"/run/netns/{self.name}") as there:
            assert setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0

    def start(self, *command, env=None, **options):
        env = {"VERBSD_RUNTIME_DIR": str(self.runtime_dir)} | (env or {})
        return Process(self.lab, ["ip", "netns", "exec", self.name, *self.prefix, *command],
                       env, **options)

    def run(self, *command, status=0, **options):
        return self.start(*command, **options).finish(status)

    def start_rdma(self, *command, **options):
        flags = ["--share-pages"] if self.share_pages else []
        return self.start(self.lab.verbsctl, "run", *flags, "--", *command, **options)

    def daemon_command(self, *options):
        link = ["--link", self.link] if self.link else []
        port = ["--dpdk-port", self.dpdk_port] if self.dpdk_port else []
        workers = ["--workers", WORKERS] if WORKERS else []
        return [self.lab.verbsd, "--netdev", self.netdev, *link, *port, *workers, *options]

    def start_daemon(self, *options, prefix=()):
        self.daemon = self.start(*prefix, *self.daemon_command(*options))
        self.daemon.until_it_says("ready")
        if self.dpdk_port and not self.dpdk_port.startswith("net_memif"):
            self.until_port_is("up")

    def device(self):
        return self.report("status")["devices"][f"roce_{self.netdev}"]

    def until_port_is(self, state):
        self.daemon.until(lambda: self.device()["state"] == state, f"the port to be {state}")

    def stop_daemon(self):
        self.daemon.stop()

    def kill_private_daemon(self):
        """Kills and reaps the private daemon, so that its death does not fail the test."""
        pid = self.report("status")["pid"]
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    def report(self, part):
        output = subprocess.check_output([self.lab.verbsctl, *part.split(), "--json"],
                                         env={"VERBSD_RUNTIME_DIR": str(self.runtime_dir)})
        return json.loads(output)

    def resources(self):
        return self.report("status")["resources"]

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.daemon.pid}/fd"))

    def counters(self, device=None):
        counters = self.report("counters")[device or f"roce_{self.netdev}"]
        return counters["device"] | counters["ports"]["1"]

    def is_listening(self):
        """Whether the host has a TCP or an RDMA CM listener, other than those for metrics."""
        sockets = subprocess.run(["ss", "-N", self.name, "-Hltn", "sport != 9791 sport != 9090"],
                                 stdout=subprocess.PIPE).stdout
        return bool(sockets or (self.daemon and self.resources().get("cm_listeners")))


class Lab:
    """Owns a scratch directory, hosts and processes, and removes them all when it is closed."""

    def __init__(self, installed=None):
        self.cleanup = contextlib.ExitStack()
        self.dir = self.scratch()
        # This is a tmpfs, like /run: on a disk, replacing the files of a sysfs tree is slow.
        self.run_dir = self.scratch("/dev/shm")
        # A private daemon is orphaned. As its subreaper, this process gets its exit status.
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        self.cleanup.callback(self.stop_private_daemons)
        # Tests use what `meson install` gives, from a place that any user can read.
        self.installed = installed or self.dir / "root"
        if installed is None:
            subprocess.run(["meson", "install", "-C", BUILD, "--no-rebuild", "--quiet",
                            "--destdir", self.installed], check=True, umask=0o022)
        self.verbsd, self.verbsctl, self.shim = (
            next(path for path in self.installed.rglob(name) if path.is_file())
            for name in ("verbsd", "verbsctl", "libverbsd-shim.so"))

    def scratch(self, parent=None):
        directory = tempfile.TemporaryDirectory(prefix="verbsd-", dir=parent)
        path = Path(self.cleanup.enter_context(directory))
        path.chmod(0o755)
        return path

    def stop_private_daemons(self):
        directories, faults = (self.dir, self.run_dir), []
        for pid in list(adopted_daemons()):
            environment = environment_of(pid)
            if environment and not any(str(directory) in environment for directory in directories):
                continue
            with open(os.pidfd_open(pid)) as ended:
                os.kill(pid, signal.SIGTERM)
                if not select.select([ended], [], [], SECONDS_TO_STOP)[0]:
                    faults.append("a private daemon hung as it stopped")
                    os.kill(pid, signal.SIGKILL)
            if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
                faults.append(f"a private daemon gave status {status}")
        logs = "".join(log.read_text(errors="replace") for directory in directories
                       for log in directory.glob("*/verbsd.log*") if log.is_file())
        assert not faults and not re.search(SANITIZER_REPORT, logs), "\n".join([*faults, logs])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def cabled_hosts(self, cpus=(None, None), mtu=1500, links=(None, None)):
        a, b = (Host(self, cpu, link) for cpu, link in zip(cpus, links))
        a.plug("wire1", b, "nic-wire2" if b.link == "dpdk" else "wire2", mtu)
        if b.link == "dpdk":
            b.give_to_dpdk("nic-wire2", "wire2", mtu)
            if a.link != "dpdk":
                a.run("ethtool", "-K", "wire1", "tx", "off")
        a.configure("wire1", 1, mtu)
        b.configure("wire2", 2, mtu)
        return a, b

    def memif_hosts(self, cpus=(None, None), mtu=1500):
        """Returns two hosts joined by memif. Their ports come up only once both daemons run."""
        hosts = [Host(self, cpu, "dpdk") for cpu in cpus]
        for number, (host, role) in enumerate(zip(hosts, ("client", "server")), 1):
            host.dpdk_port = (f"net_memif0,role={role},socket-abstract=no,"
                              f"socket={self.dir}/{hosts[0].name}.memif")
            host.ip(f"tuntap add wire{number} mode tap user 0")
            host.configure(f"wire{number}", number, mtu)
        return hosts

    def switch(self):
        switch = Host(self)
        switch.ip("link add bridge0 type bridge mcast_snooping 0")
        switch.ip("link set bridge0 up")
        return switch

    def host_on(self, switch, number, mtu=1500, link=None, cpu=None):
        host = Host(self, cpu, link)
        host.plug(f"wire{number}", switch, f"port{number}", mtu)
        switch.ip(f"link set port{number} mtu {mtu} master bridge0 up")
        host.configure(f"wire{number}", number, mtu)
        return host

    def bridged_hosts(self, link=None):
        switch = self.switch()
        return switch, *(self.host_on(switch, number, link=link) for number in (1, 2))


def serve(hosts, *options):
    """Starts each host's daemon, and waits until their ports are up."""
    for host in hosts:
        host.start_daemon(*options)
    for host in hosts:
        host.until_port_is("up")
    return hosts


def serve_with_setup(hosts, setup):
    share_pages, options = MEMORY_SETUPS[setup]
    for host in hosts:
        host.share_pages = share_pages
    yield serve(hosts, *options)
    for host in hosts:
        host.stop_daemon()


def assert_no_warnings(hosts):
    """Stops the daemons, which makes them log all that they have yet to, and checks their logs."""
    # Many QPs can overfill a ring while the machine keeps a daemon from running.
    has_overrun = any(host.counters()["drop_rx_ring_full"] for host in hosts)
    excused = r"(?!.*\[(overrun|loss)\])" if has_overrun else ""
    for host in hosts:
        host.stop_daemon()
        host.daemon.assert_never_prints(f"verbsd: (warning|error): {excused}")


def until_released(*hosts):
    for host in hosts:
        wait_for(lambda: not host.resources(), "the daemon to release what was left")


def inject_fault(hosts, spec):
    """Injects a fault into what each host sends. Returns a function that counts the hits."""
    for host in hosts:
        host.run(host.lab.verbsctl, "fault", "add", f"{spec},direction=out")
    return lambda: sum(row["hits"] for host in hosts for row in host.report("fault list"))


def lose_packets(switch, percent, which="udp dport 4791"):
    """Makes the switch drop packets at random. Returns a function that counts the drops. This is
    for what inject_fault cannot reach: TCP segments, GSO, the CM, and peers that are not ours."""
    chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
    switch.run("nft", "add table bridge loss; flush table bridge loss; "
               "add chain bridge loss forward { type filter hook forward priority 0; }; "
               f"add rule bridge loss forward {which} {chance} counter drop")
    return lambda: int(re.search(r"packets (\d+)", switch.run("nft", "list", "ruleset"))[1])


def preloading(name):
    """Returns a command prefix that adds a library from tests/meson.build to LD_PRELOAD."""
    return ["sh", "-c", 'LD_PRELOAD="$LD_PRELOAD $0" exec "$@"', BUILD / f"tests/lib{name}.so"]


def start_gated(host, *command):
    """Returns a program that blocks where programs/hold.cc says, and a function to release it."""
    gate = host.lab.dir / f"gate-{next(_serial)}"
    program = host.start_rdma("env", f"VERBSD_TEST_GATE={gate}", *preloading("hold"), *command)
    return program, lambda: host.start("install", "-D", "/dev/null", gate).finish()


def start_server(host, *command, **options):
    """Starts an RDMA program, and waits until the host has a listener."""
    server = host.start_rdma(*command, **options)
    server.until(host.is_listening, "listening")
    return server


def start_pair(server, client, server_command, client_command, is_listening=None, prefix=()):
    """Starts the two ends of an RDMA program. The client connects only when the server listens."""
    runs_ahead = re.search(r"\bib_\w+ (.* )?-R\b|\bqperf .*-cm1", client_command)
    serving = server.start_rdma(*(preloading("hold") if runs_ahead else []), *prefix,
                                *server_command.split())
    serving.until(is_listening or server.is_listening, "listening", TIMEOUT)
    if not runs_ahead:
        return serving, client.start_rdma(*prefix, *client_command.split())
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(serving.stop)
        calling, release = start_gated(client, *prefix, *client_command.split())
        calling.until(lambda: "ready for the gated client" in serving.output, "its server listened",
                      TIMEOUT)
        release()
        on_failure.pop_all()
    return serving, calling


def run_pair(server, client, server_command, client_command, server_ends=True, complaint=None):
    """Runs the two ends of an RDMA program, and returns what the client printed. Neither may print
    anything that matches `complaint`."""
    wait_for(lambda: not server.is_listening(), "the last server to go")
    serving, calling = start_pair(server, client, server_command, client_command)
    try:
        output = calling.finish()
        if server_ends:
            serving.finish()
        if complaint:
            for end in (calling, serving):
                end.assert_never_prints(complaint)
    finally:
        serving.stop()
    return output


def run_tool(server, client, command, address=None):
    """Runs a program whose client takes the server's command followed by the server's address."""
    return run_pair(server, client, command, f"{command} {address or server.ipv4}")
