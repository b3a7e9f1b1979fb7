"""Test hosts: network namespaces, the links between them, and the processes in them."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("VERBSD_BUILD", "build")
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
PATIENCE = 120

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
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        actual = self.popen.returncode
        assert actual is not None and status in (actual, None), \
            f"{' '.join(self.command)} gave status {actual}:\n{self.output[-3000:]}"
        return self.output

    def stop(self):
        self.popen.terminate()
        try:
            self.popen.wait(10)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()


class Host:
    def __init__(self, lab, cpu=None):
        self.lab = lab
        self.name = f"verbsd-{os.getpid()}-{next(_serial)}"
        self.runtime_dir = lab.dir / self.name
        self.prefix = [] if cpu is None else ["taskset", "-c", str(cpu)]
        self.share_pages = False
        self.daemon = self.netdev = self.ipv4 = self.ipv6 = None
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

    def start_daemon(self, *options):
        self.daemon = self.start(self.lab.verbsd, "--netdev", self.netdev, "--link", "af_packet",
                                 *options)
        self.daemon.until_it_says("ready")

    def stop_daemon(self):
        self.daemon.popen.terminate()
        self.daemon.finish()

    def report(self, part):
        output = subprocess.run([self.lab.verbsctl, part, "--json"], check=True,
                                env={"VERBSD_RUNTIME_DIR": str(self.runtime_dir)},
                                stdout=subprocess.PIPE).stdout
        return json.loads(output)

    def resources(self):
        return self.report("status")["resources"]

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
        self.dir = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="verbsd-")))
        self.dir.chmod(0o755)
        # Tests use what `meson install` gives, from a place that any user can read.
        self.installed = installed or self.dir / "root"
        if installed is None:
            subprocess.run(["meson", "install", "-C", BUILD, "--no-rebuild", "--quiet",
                            "--destdir", self.installed], check=True, umask=0o022)
        self.verbsd, self.verbsctl, self.shim = (
            next(path for path in self.installed.rglob(name) if path.is_file())
            for name in ("verbsd", "verbsctl", "libverbsd-shim.so"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def cabled_hosts(self, cpus=(None, None), mtu=1500):
        a, b = (Host(self, cpu) for cpu in cpus)
        a.ip(f"link add wire1 type veth peer name wire2 netns {b.name}")
        a.configure("wire1", 1, mtu)
        b.configure("wire2", 2, mtu)
        return a, b

    def switch(self):
        switch = Host(self)
        switch.ip("link add bridge0 type bridge mcast_snooping 0")
        switch.ip("link set bridge0 up")
        return switch

    def host_on(self, switch, number, mtu=1500):
        host = Host(self)
        switch.ip(f"link add port{number} type veth peer name wire{number} netns {host.name}")
        switch.ip(f"link set port{number} mtu {mtu} master bridge0 up")
        host.configure(f"wire{number}", number, mtu)
        return host


def lose_roce_packets(switch, percent):
    """Returns a function that tells how many have been dropped."""
    switch.run("nft", "add table bridge loss; "
               "add chain bridge loss forward { type filter hook forward priority 0; }; "
               "add rule bridge loss forward udp dport 4791 "
               f"numgen random mod 100 < {percent} counter drop")
    return lambda: int(re.search(r"packets (\d+)", switch.run("nft", "list", "ruleset"))[1])


def run_pair(server, client, server_command, client_command, server_ends=True):
    """Runs the two ends of an RDMA program, and returns what the client printed."""
    wait_for(lambda: not server.is_listening(), "the last server to go")
    serving = server.start_rdma(*server_command.split())
    try:
        serving.until(server.is_listening, "listening", PATIENCE)
        output = client.start_rdma(*client_command.split()).finish()
        if server_ends:
            serving.finish()
    finally:
        serving.stop()
    return output


def run_tool(server, client, command, address=None):
    """For the programs whose client takes the server's command and then its address."""
    return run_pair(server, client, command, f"{command} {address or server.ipv4}")
