"""The shim's listing of /sys/class/infiniband_verbs, when the device numbers have gaps."""

import re
import sys

import pytest

from tests.harness.daemon_tools import loopback_host
from tests.harness.lab import BUILD

# With the daemon's own uverbs1. The names differ in length, and are created out of order.
ADDED = [65535, 7, 300, 2, 10, 4096, 9, 41]
NUMBERS = sorted([1, *ADDED])

# The start of a program that reads the directory through the shim's wrappers.
PRELUDE = """
import ctypes, itertools, os
from concurrent.futures import ThreadPoolExecutor

libc = ctypes.CDLL(None)
libc.opendir.restype = libc.readdir.restype = ctypes.c_void_p
libc.telldir.restype = ctypes.c_long
D_NAME_OFFSET = 19

def opendir():
    return ctypes.c_void_p(libc.opendir(b"/sys/class/infiniband_verbs"))

def devices(stream):
    while entry := libc.readdir(stream):
        name = ctypes.string_at(entry + D_NAME_OFFSET)
        if name.startswith(b"uverbs"):
            yield int(name.removeprefix(b"uverbs"))

def read(stream, count=None):
    return list(itertools.islice(devices(stream), count))

stream = opendir()
"""

# Each prints one whole listing.
PROGRAMS = {
    "once": "print(read(stream))",
    "rewinddir": "read(stream); libc.rewinddir(stream); print(read(stream))",
    "seekdir": "start = read(stream, 2); position = ctypes.c_long(libc.telldir(stream));"
               "read(stream); libc.seekdir(stream, position); print(start + read(stream))",
    "two_at_once": "start = read(stream, 2); read(opendir(), 1); print(start + read(stream))",
    "another_thread": "print(ThreadPoolExecutor().submit(read, stream).result())",
}


@pytest.fixture(scope="module")
def host(shared_lab):
    """Its sysfs tree has lost uverbs0, and has an entry with the name extraN for each of ADDED."""
    host = loopback_host(shared_lab)
    entries = host.runtime_dir / "sys/class/infiniband_verbs"
    (entries / "uverbs0").unlink()
    for number in ADDED:
        target = f"../../devices/virtual/extra{number}"
        (entries / target).mkdir()
        (entries / target / "ibdev").write_text(f"extra{number}\n")
        (entries / f"uverbs{number}").symlink_to(target)
    return host


def run(host, program, **env):
    return host.start_rdma(sys.executable, "-c", PRELUDE + program, env=env).finish().strip()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_listing_gives_the_devices_that_exist_in_order(host, program):
    assert run(host, PROGRAMS[program]) == str(NUMBERS)


@pytest.mark.parametrize("program", PROGRAMS)
def test_verbsd_devices_selects_from_the_listing(host, program):
    selection = "extra65535,iwarp_lo,extra300,extra9"
    assert run(host, PROGRAMS[program], VERBSD_DEVICES=selection) == str([1, 9, 300, 65535])


def test_libibverbs_finds_the_device_after_a_gap(lab):
    host = loopback_host(lab)
    (host.runtime_dir / "sys/class/infiniband_verbs/uverbs0").unlink()
    listing = host.start_rdma("ibv_devices",
                              env={"LD_PRELOAD": str(BUILD / "tests/libno-rdma-netlink.so")})
    assert re.findall(r"\w+_lo", listing.finish()) == ["iwarp_lo"]


def test_the_tree_keeps_its_own_order_under_its_real_path(host):
    """A program that deletes each entry as it reads it would otherwise miss some."""
    entries = host.runtime_dir / "sys/class/infiniband_verbs"
    expected = [entry.name for entry in entries.iterdir()]
    assert run(host, f"print(os.listdir('{entries}'))") == str(expected)
