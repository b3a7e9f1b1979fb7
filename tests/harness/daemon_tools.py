"""Helpers that start, query and stall a daemon, and run programs as other users."""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness import counter_coverage
from tests.harness.lab import BUILD, ROOT, SECONDS_TO_STOP, Host, wait_for

# Runs a command as a second unprivileged user, beside NOBODY.
STRANGER = ["setpriv", "--reuid=65533", "--regid=65533", "--clear-groups"]


def tool(name):
    """Finds a server's program. `./dev` only unpacks those, since installing starts them."""
    unpacked = f"{BUILD}/tools/usr/bin:{BUILD}/tools/usr/sbin"
    path = shutil.which(name, path=f"{unpacked}:{os.environ['PATH']}")
    assert path, f"{name} is missing: `./dev` fetches it for the suite that needs it"
    return path


def loopback_host(lab, *options, **how):
    """Returns a host whose daemon serves lo."""
    host = Host(lab)
    host.netdev, host.ipv4 = "lo", "127.0.0.1"
    host.daemon = host.start(lab.verbsd, "--netdev", "lo", *options, **how)
    host.daemon.until_it_says("ready")
    return host


def leased_host(lab):
    """Yields a host whose private daemon stays between runs."""
    host = Host(lab)
    host.netdev = "lo"
    host.start_rdma("sh", "-c", "echo up; exec sleep 3600").until_it_says("up")
    yield host
    counter_coverage.read_daemon(lab.verbsctl, host.runtime_dir, SECONDS_TO_STOP)


def start_as(host, user, *command, **options):
    return host.start(*user, host.lab.verbsctl, "run", "--", *command, **options)


def start_script(host, name, *arguments, user=()):
    """Runs a script of tests/programs. Its source is passed, since `user` may not reach it."""
    source = (ROOT / "tests/programs" / name).read_text()
    return start_as(host, user, sys.executable, "-uc", source, *arguments, stdin=subprocess.PIPE)


def send_datagrams(host, gid_index, *destinations, **fields):
    start_script(host, "send_datagrams.py", f"roce_{host.netdev}", gid_index, *destinations,
                 *(f"{name}={value}" for name, value in fields.items())).finish()


def verbsctl(host, *words, user=(), status=0):
    return host.run(*user, host.lab.verbsctl, *words, status=status)


def verbsctl_json(host, *words, **options):
    return json.loads(verbsctl(host, *words, "--json", **options))


def start_capture(host, *words, user=()):
    capture = host.start(*user, host.lab.verbsctl, *words)
    capture.until_it_says("listening")
    return capture


def worker_thread(daemon, number):
    """Returns the worker's thread id, once it has started and gone to sleep."""
    task = wait_for(lambda: next((task for task in Path(f"/proc/{daemon}/task").iterdir()
                                  if (task / "comm").read_text() == f"verbsd-w{number}\n"), None),
                    "the worker")
    wait_for(lambda: (task / "wchan").read_text() in ("ep_poll", "do_epoll_wait"), "it to sleep")
    return int(task.name)


@contextlib.contextmanager
def stuck_worker(daemon, number):
    """Stops one sleeping worker thread with ptrace, for the duration of the block."""
    seize, interrupt, detach, any_thread = 0x4206, 0x4207, 17, 0x40000000
    ptrace = ctypes.CDLL(None).ptrace
    thread = worker_thread(daemon, number)
    assert ptrace(seize, thread, None, None) == 0 and ptrace(interrupt, thread, None, None) == 0
    os.waitpid(thread, any_thread)
    try:
        yield
    finally:
        if ptrace(detach, thread, None, None) != 0:
            os.waitpid(thread, any_thread)


def has_daemon(host):
    with open(host.runtime_dir / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def status_kib(host, field):
    status = Path(f"/proc/{host.daemon.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1])
