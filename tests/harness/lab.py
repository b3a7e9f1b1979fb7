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
PATIENCE = 120
SECONDS_TO_STOP = 10
# What a daemon has unless its test says otherwise. With neither, it has what a user's would.
LINK = os.environ.get("VERBSD_TEST_LINK")
WORKERS = os.environ.get("VERBSD_TEST_WORKERS")
SHARED_LINKS = ["af_packet", "af_xdp", "socket"]
# Each way to application memory. The second also has two workers, so packets cross between them.
SETUPS = {"descriptor": (False, []), "shared-pages": (True, ["--workers", "2"])}
# Each tool checks at one end only, and the pingpongs exit with 0 whatever they find.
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
    """The rows of numbers in perftest's table."""
    rows = [line.split() for line in output.splitlines()]
    return [[float(word) for word in row] for row in rows
            if len(row) >= 5 and all(re.fullmatch(r"[\d.]+|inf|-?nan", word) for word in row)]


def failed_only_as_it_exited(output):
    """rping 44 closes its channel under its event thread, which may be between two calls.
    interop/test_rxe.py shows it. The output must be a good run's, with that one line more."""
    race = "rdma_get_cm_event: Bad file descriptor\n"
    # These go to standard error, so they can land within a line of data.
    usual = r"(client|server) DISCONNECT EVENT\.\.\.\n|wait for RDMA_READ_ADV state 10\n"
    rest = re.sub(usual, "", output.replace(race, "", 1))
    return race in output and bool(
        re.fullmatch(r"((server )?ping data: rdma-ping-\d+: [A-z]*\n)*", rest))


class Process:
    """A command whose output goes to a file, so that it can be read while it runs."""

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

    def finish(self, status=0, seconds=PATIENCE):
        """Waits, checks the exit status unless that is None, and returns the output."""
        if status is not None:
            self.expected_status = status
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        actual, command = self.popen.returncode, " ".join(self.command)
        if actual == 255 and "rping" in self.command and failed_only_as_it_exited(self.output):
            actual = 0
        assert actual is not None and status in (actual, None), \
            f"{command} gave status {actual}:\n{self.output[-3000:]}"
        self.never_said(WRONG_DATA)
        return self.output

    def never_said(self, pattern):
        output = self.output
        found = re.search(pattern, output)
        assert not found, f"{' '.join(self.command)} said:\n{output[found.start():][:8000]}"

    def note_counters(self):
        if self.is_daemon and self.runtime_dir and self.running:
            counter_coverage.read_daemon(self.lab.verbsctl, self.runtime_dir, SECONDS_TO_STOP)

    def kill(self):
        """For a test that means it to die. A daemon that is killed in any other way fails it."""
        self.note_counters()
        self.popen.kill()
        self.finish(-signal.SIGKILL)

    def stop(self):
        """A daemon must go when asked, with status 0 or the one that `finish` was given."""
        if self.is_stopped:
            return
        self.is_stopped, hung = True, False
        self.note_counters()
        self.popen.terminate()
        try:
            self.popen.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            hung = True
            self.popen.kill()
            self.popen.wait()
        self.never_said(f"{SANITIZER_REPORT}|{WRONG_DATA}")
        if self.is_daemon:
            assert not hung, f"the daemon hung as it stopped:\n{self.output[-3000:]}"
            assert self.popen.returncode == self.expected_status, \
                f"the daemon gave status {self.popen.returncode}:\n{self.output[-3000:]}"


def adopted_daemons():
    """Those that `verbsctl run` started, each in a session of its own."""
    for children in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for pid in map(int, children.read_text().split()):
                if (Path(f"/proc/{pid}/comm").read_bytes() == b"verbsd\n"
                        and os.getsid(pid) != os.getsid(0)):
                    yield pid


def environment_of(pid):
    """Empty once it has begun to exit."""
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
        return subprocess.run(["ip", "-n", self.name, *words.split()], check=True,
                              stdout=subprocess.PIPE, text=True).stdout

    def configure(self, netdev, number, mtu=1500, subnet="192.0.2"):
        """GID 1 is then the IPv4 address, and GID 2 the IPv6 one."""
        self.netdev, self.ipv4, self.ipv6 = netdev, f"{subnet}.{number}", f"fd00::{number}"
        self.run("sh", "-c", f"echo 0 >/proc/sys/net/ipv6/conf/{netdev}/accept_dad")
        self.ip(f"addr add {self.ipv4}/24 dev {netdev}")
        self.ip(f"addr add {self.ipv6}/64 dev {netdev}")
        self.ip(f"link set {netdev} mtu {mtu} up")

    def add_veth(self, netdev, other, other_netdev, options=""):
        # If both ends had one index, the kernel would take up to a second to act on their carrier.
        index = 1000 * (1 + next(_serial))
        self.ip(f"link add {netdev} index {index} {options} type veth "
                f"peer name {other_netdev} index {index + 500} {options} netns {other.name}")

    def plug(self, netdev, other, other_netdev, mtu=1500):
        """Joins the host to another by veth. With the link dpdk, `netdev` is a TAP, and DPDK's
        af_packet driver stands in for a NIC's on a veth that the kernel does not hear."""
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
        """Sockets made in this context belong to the host."""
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
        """For a test that means it to die."""
        pid = self.report("status")["pid"]
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    def report(self, part):
        output = subprocess.run([self.lab.verbsctl, part, "--json"], check=True,
                                env={"VERBSD_RUNTIME_DIR": str(self.runtime_dir)},
                                stdout=subprocess.PIPE).stdout
        return json.loads(output)

    def resources(self):
        return self.report("status")["resources"]

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.daemon.pid}/fd"))

    def counters(self, device=None):
        counters = self.report("counters")[device or f"roce_{self.netdev}"]
        return counters["device"] | counters["ports"]["1"]

    def is_listening(self):
        """On TCP, or through the RDMA CM."""
        sockets = subprocess.run(["ss", "-N", self.name, "-Hltn"], stdout=subprocess.PIPE).stdout
        return bool(sockets or (self.daemon and self.resources().get("cm_listeners")))


class Lab:
    """Owns a scratch folder, hosts and processes, and removes them all when it is closed."""

    def __init__(self, installed=None):
        self.cleanup = contextlib.ExitStack()
        self.dir = self.scratch()
        # In memory, as /run is: on a disk, replacing the many files of a sysfs tree is slow.
        self.run_dir = self.scratch("/dev/shm")
        # A private daemon leaves its parent. It then becomes ours, which gives us its exit status.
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
        folder = tempfile.TemporaryDirectory(prefix="verbsd-", dir=parent)
        path = Path(self.cleanup.enter_context(folder))
        path.chmod(0o755)
        return path

    def stop_private_daemons(self):
        folders, faults = (self.dir, self.run_dir), []
        for pid in list(adopted_daemons()):
            environment = environment_of(pid)
            if environment and not any(str(folder) in environment for folder in folders):
                continue
            with open(os.pidfd_open(pid)) as ended:
                os.kill(pid, signal.SIGTERM)
                if not select.select([ended], [], [], SECONDS_TO_STOP)[0]:
                    faults.append("a private daemon hung as it stopped")
                    os.kill(pid, signal.SIGKILL)
            if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
                faults.append(f"a private daemon gave status {status}")
        logs = "".join(log.read_text(errors="replace") for folder in folders
                       for log in folder.glob("*/verbsd.log") if log.is_file())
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
        """The ports come up a moment after both daemons have started: see `serve`."""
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


def serve(hosts, *options):
    """Starts each host's daemon, and waits until their ports are up."""
    for host in hosts:
        host.start_daemon(*options)
    for host in hosts:
        host.until_port_is("up")
    return hosts


def serving(hosts, setup):
    share_pages, options = SETUPS[setup]
    for host in hosts:
        host.share_pages = share_pages
    yield serve(hosts, *options)
    for host in hosts:
        host.stop_daemon()


def lose_packets(switch, percent, which="udp dport 4791"):
    """Returns a function that tells how many have been dropped."""
    switch.run("nft", "add table bridge loss; flush table bridge loss; "
               "add chain bridge loss forward { type filter hook forward priority 0; }; "
               f"add rule bridge loss forward {which} "
               f"numgen random mod 100 < {percent} counter drop")
    return lambda: int(re.search(r"packets (\d+)", switch.run("nft", "list", "ruleset"))[1])


def preloading(name):
    """Words before a command that add a library of tests/meson.build to those that it preloads."""
    return ["sh", "-c", 'LD_PRELOAD="$LD_PRELOAD $0" exec "$@"', BUILD / f"tests/lib{name}.so"]


def start_held(host, *command):
    """Gives a program that waits where e2e/hold.cc says, and a function that lets it go on."""
    gate = host.lab.dir / f"gate-{next(_serial)}"
    program = host.start_rdma("env", f"VERBSD_TEST_GATE={gate}", *preloading("hold"), *command)
    return program, lambda: host.start("install", "-D", "/dev/null", gate).finish()


def start_pair(server, client, server_command, client_command, is_listening=None):
    """Starts the two ends of an RDMA program. The client connects only when the server listens."""
    connects_twice = re.search(r"\bib_\w+ (.* )?-R\b", server_command)
    prefix = preloading("hold") if connects_twice else []
    serving = server.start_rdma(*prefix, *server_command.split())
    serving.until(is_listening or server.is_listening, "listening", PATIENCE)
    if not connects_twice:
        return serving, client.start_rdma(*client_command.split())
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(serving.stop)
        calling, release = start_held(client, *client_command.split())
        calling.until(lambda: "listening again" in serving.output, "its server listened again",
                      PATIENCE)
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
                end.never_said(complaint)
    finally:
        serving.stop()
    return output


def run_tool(server, client, command, address=None):
    """For the programs whose client takes the server's command and then its address."""
    return run_pair(server, client, command, f"{command} {address or server.ipv4}")
