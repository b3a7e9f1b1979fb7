"""Real applications, unmodified and with no special settings."""

import glob
import json
import os
import re

import pytest

from tests.harness import applications as app
from tests.harness.applications import ends_on, expect_traffic
from tests.harness.checked_traffic import TRANSPORTS
from tests.harness.lab import MIB, assert_no_warnings, run_pair, start_server, wait_for


@pytest.fixture(scope="module", autouse=True)
def the_network_is_healthy_so_nothing_is_a_warning(pair):
    yield
    assert_no_warnings(pair)


@pytest.fixture(autouse=True)
def nothing_is_left(pair):
    yield
    wait_for(lambda: not any(host.resources() for host in pair), "resources to be released")


def test_ucx_info(pair):
    app.ucx_info(pair[0])


@pytest.mark.parametrize("test, size", app.UCX_TESTS)
def test_ucx_perftest(pair, test, size):
    app.ucx_perftest(ends_on("roce", pair), test, size)


def test_ucx_connects_through_the_rdma_cm(pair):
    server, client = ends = ends_on("roce", pair)
    command = "env UCX_TLS=rc_verbs,ud_verbs UCX_SOCKADDR_TLS_PRIORITY=rdmacm io_demo"
    with expect_traffic(ends, 100 * 4096):
        run_pair(server, client, f"{command} -d 4096",
                 f"{command} -d 4096 -i 100 -o write {server.ipv4}", server_ends=False,
                 complaint="ERROR")


@pytest.mark.parametrize("transport, endpoint", app.FABRIC_ENDPOINTS)
def test_libfabric(pair, transport, endpoint):
    def logs():
        return [line for host in pair for line in host.daemon.output.splitlines()
                if "rdma_listen on" not in line]

    before = logs()
    app.fi_pingpong(ends_on(transport, pair), endpoint)
    # libfabric probes the inline limit by creating QPs until one fails, which must not be logged.
    assert logs() == before


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("program", ["rstream", "riostream"])
def test_rsockets(pair, transport, program):
    ends = ends_on(transport, pair)
    command = f"{program} -T v -S 65536 -C 10 -I 3"
    with expect_traffic(ends, 2 * 30 * 65536):
        output = run_pair(*ends, command, f"{command} -s {ends[0].ipv4}", complaint="failed")
    assert re.search(r"^custom +64k +10 +3 ", output, re.M)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_rcopy(pair, transport):
    ends, source = ends_on(transport, pair), pair[0].lab.dir / "random"
    source.write_bytes(os.urandom(64 * MIB))
    copy = source.with_name(f"copy-{transport}")
    with expect_traffic(ends, 64 * MIB):
        run_pair(*ends, "rcopy", f"rcopy {source} {ends[0].ipv4}:{copy}", server_ends=False)
    assert copy.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_socket_program_under_librspreload(pair, transport):
    """With -T s, rstream calls the C library's socket functions."""
    server, client = ends = ends_on(transport, pair)
    env = {"LD_PRELOAD": glob.glob("/usr/lib/*/rsocket/librspreload.so")[0]}
    command = "rstream -T s -T v -S 65536 -C 10 -I 3".split()
    with expect_traffic(ends, 2 * 30 * 65536):
        serving = start_server(server, *command, env=env)
        assert "failed" not in client.start_rdma(*command, "-s", server.ipv4, env=env).finish()
        assert "failed" not in serving.finish()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio(pair, transport, verb):
    ends = ends_on(transport, pair)
    job = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=8m"
    # fio asks for no RNR retries, so its receiver must have a buffer posted for every send.
    depth = 128 if verb == "send" else 4
    with expect_traffic(ends, 8 * MIB):
        output = run_pair(*ends, f"{job} --rw=read --iodepth={depth}",
                          f"{job} --rw=write --iodepth=4 --verb={verb} "
                          f"--hostname={ends[0].ipv4} --output-format=json")
    result = json.loads(output[output.index("{"):])["jobs"][0]
    assert (result["error"], result["write"]["io_bytes"]) == (0, 8 * MIB)
