"""Today's daemon against the last release, which is built from the repository's history."""

import subprocess

import pytest

from tests.harness.iwarp import OnIwarp
from tests.harness.lab import MIB, Lab, lose_packets, result_rows, run_tool, serve
from tests.harness.stock_tools import pingpong, rping
from tests.harness.systems import release_source


@pytest.fixture(scope="module")
def released():
    source = release_source()
    if not (source / "root").exists():
        for command in ("meson setup -Ddebug=false build",
                        "meson install -C build --quiet --destdir ../root"):
            subprocess.run(command.split(), cwd=source, check=True, umask=0o022)
    return source / "root"


@pytest.fixture(scope="module", params=["lossless", "lossy"])
def ends(installed, released, request):
    with Lab(installed) as lab, Lab(released) as old_lab:
        switch = lab.switch()
        hosts = lab.host_on(switch, 1), old_lab.host_on(switch, 2)
        dropped = lose_packets(switch, 1 if request.param == "lossy" else 0)
        yield serve(hosts)
        assert (dropped() > 0) == (request.param == "lossy")
        for host in hosts:
            counters = host.counters()
            assert [name for name in counters
                    if name.startswith("drop_bad") and counters[name]] == []


@pytest.fixture(params=["today-serves", "release-serves"])
def roles(ends, request):
    """The server, then the client."""
    return ends if request.param == "today-serves" else ends[::-1]


def test_rping_finds_every_byte_right_on_both_transports(roles):
    for size in (100, 4096, 65000):
        rping(*roles, count=30, size=size)
        rping(*map(OnIwarp, roles), count=30, size=size)


def test_the_ends_share_no_version_of_the_bulk_leg_and_use_standard_packets(roles):
    run_tool(*roles, "ib_write_bw -x 1 -F -u 17 -n 200")
    server, client = (host.counters() for host in roles)
    assert client["bulk_offers"] > 0 and server["drop_bulk_refused"] > 0
    assert client["bulk_legs"] == server["bulk_legs"] == 0


def test_pingpong(roles):
    for size in (8, 4096, 100000):
        pingpong(*roles, f"-s {size}")


@pytest.mark.parametrize("operation, size", [
    *((operation, size) for operation in ("write", "read", "send") for size in (8, 4096, MIB)),
    ("atomic", 8)])
def test_pipelined_requests(roles, operation, size):
    command = f"ib_{operation}_bw -F -N -u 17 -s {size} -n {20 if size == MIB else 1000}"
    assert result_rows(run_tool(*roles, f"{command} -x 1"))[0][0] == size
    assert result_rows(run_tool(*map(OnIwarp, roles), f"{command} -R"))[0][0] == size
