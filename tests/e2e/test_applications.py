"""Real applications, unmodified and with no special settings."""

import glob
import json
import re

import pytest

from tests.harness import applications as app
from tests.harness.applications import MIB, moving, on
from tests.harness.lab import run_pair, serve, wait_for

TRANSPORTS = ["roce", "iwarp"]


@pytest.fixture(scope="module")
def hosts(shared_lab):
    return serve(shared_lab.cabled_hosts())


@pytest.fixture(autouse=True)
def nothing_is_left(hosts):
    yield
    wait_for(lambda: not any(host.resources() for host in hosts), "resources to be released")


def test_ucx_info(hosts):
    app.ucx_info(hosts[0])


@pytest.mark.parametrize("test, size", app.UCX_TESTS)
def test_ucx_perftest(hosts, test, size):
    app.ucx_perftest(on("roce", hosts), test, size)


def test_ucx_connects_through_the_rdma_cm(hosts):
    server, client = ends = on("roce", hosts)
    command = "env UCX_TLS=rc_verbs,ud_verbs UCX_SOCKADDR_TLS_PRIORITY=rdmacm io_demo"
    with moving(ends, 100 * 4096):
        run_pair(server, client, f"{command} -d 4096",
                 f"{command} -d 4096 -i 100 -o write {server.ipv4}", server_ends=False,
                 complaint="ERROR")


@pytest.mark.parametrize("transport, endpoint", app.FABRIC_ENDPOINTS)
def test_libfabric(hosts, transport, endpoint):
    logs = [host.daemon.output for host in hosts]
    app.fi_pingpong(on(transport, hosts), endpoint)
    # It finds the inline limit by having QPs refused.
    assert [host.daemon.output for host in hosts] == logs


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("program", ["rstream", "riostream"])
def test_rsockets(hosts, transport, program):
    ends = on(transport, hosts)
    command = f"{program} -T v -S 65536 -C 10 -I 3"
    with moving(ends, 2 * 30 * 65536):
        output = run_pair(*ends, command, f"{command} -s {ends[0].ipv4}", complaint="failed")
    assert re.search(r"^custom +64k +10 +3 ", output, re.M)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_rcopy(hosts, transport):
    ends, source = on(transport, hosts), app.random_file(hosts[0].lab.dir, 64 * MIB)
    copy = source.with_name(f"copy-{transport}")
    with moving(ends, 64 * MIB):
        run_pair(*ends, "rcopy", f"rcopy {source} {ends[0].ipv4}:{copy}", server_ends=False)
    assert copy.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_socket_program_under_librspreload(hosts, transport):
    """With -T s, rstream calls the C library's socket functions."""
    server, client = ends = on(transport, hosts)
    env = {"LD_PRELOAD": glob.glob("/usr/lib/*/rsocket/librspreload.so")[0]}
    command = "rstream -T s -T v -S 65536 -C 10 -I 3".split()
    with moving(ends, 2 * 30 * 65536):
        serving = server.start_rdma(*command, env=env)
        serving.until(server.is_listening, "listening")
        assert "failed" not in client.start_rdma(*command, "-s", server.ipv4, env=env).finish()
        assert "failed" not in serving.finish()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio(hosts, transport, verb):
    ends = on(transport, hosts)
    job = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=8m"
    # fio asks for no RNR retries, so its receiver must have a buffer posted for every send.
    depth = 128 if verb == "send" else 4
    with moving(ends, 8 * MIB):
        output = run_pair(*ends, f"{job} --rw=read --iodepth={depth}",
                          f"{job} --rw=write --iodepth=4 --verb={verb} "
                          f"--hostname={ends[0].ipv4} --output-format=json")
    result = json.loads(output[output.index("{"):])["jobs"][0]
    assert (result["error"], result["write"]["io_bytes"]) == (0, 8 * MIB)
