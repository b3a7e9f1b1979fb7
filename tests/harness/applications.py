"""Middleware between two hosts. Each check also shows that its data went through the daemon."""

import contextlib
import functools
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness.iwarp import OnIwarp
from tests.harness.lab import result_rows, run_pair, run_tool

UCX_TESTS = [("tag_lat", 8), ("tag_bw", 65536), ("ucp_put_bw", 65536), ("ucp_get", 65536),
             ("ucp_fadd", 8), ("ucp_cswap", 8)]
# UCX 1.18 logs that it has no key for a remote flush, calls no verb for one, and goes on.
UCX_COMPLAINT = r"(ERROR|WARN)(?!.*(flush\(remote\) is not supported|flush: Unsupported operation))"
# The kind and call of what the checker finds in UCX: see docs/checker.md.
UCX_FINDINGS = {"receive free", "receive munmap", "receive ibv_dereg_mr"}
FABRIC_ENDPOINTS = [("roce", "msg"), ("roce", "rdm"), ("roce", "dgram"), ("iwarp", "msg"),
                    ("iwarp", "rdm")]


def conda_forge(*packages):
    """Returns an environment of conda-forge's rdma-core, UCX, libfabric and these packages."""
    prefix = Path.home() / ".cache/verbsd" / "-".join(["conda-forge", *packages]).replace("=", "-")
    if not prefix.exists():
        if not shutil.which("micromamba"):
            pytest.skip("conda-forge's builds need micromamba")
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c",
                        "conda-forge", "rdma-core", "ucx", "libfabric", *packages], check=True)
    return prefix


def findings_of(output):
    """Returns the checker's findings, each from its kind on, without the notes."""
    return re.findall(r"verbsctl: check: \[(?!note)(.*)", output)


def ends_on(transport, hosts):
    """Returns the server, then the client, each limited to that transport's device for iWARP."""
    return [OnIwarp(host) if transport == "iwarp" else host for host in reversed(hosts)]


@contextlib.contextmanager
def expect_traffic(ends, at_least):
    def total():
        return sum(end.counters()["rcvd_bytes"] for end in ends)

    before = total()
    yield
    assert total() - before >= at_least, "the data bypassed the daemon"


@functools.cache
def ucx_command(prefix=""):
    """A ucx_perftest that was built with MPI looks for its peer there, unless it is told not to."""
    command = f"env UCX_TLS=rc_verbs,ud_verbs {prefix}ucx_perftest"
    linked = subprocess.getoutput(f"ldd $(which {prefix.rpartition(' ')[2]}ucx_perftest)")
    return command + " -P 0" * ("libmpi" in linked)


def ucx_perftest(ends, test, size, prefix="", count=200):
    command = ucx_command(prefix)
    with expect_traffic(ends, size * count):
        output = run_pair(*ends, command,
                          f"{command} {ends[0].ipv4} -t {test} -s {size} -n {count} -w 10 -f",
                          complaint=UCX_COMPLAINT)
    assert result_rows(output)[-1][0] == count


def ucx_info(host, prefix=""):
    output = host.start_rdma(f"{prefix}ucx_info", "-d").finish()
    offered = set(re.findall(r"Transport: (\w+_verbs)\n#\s+Device: (\S+)", output))
    assert offered == {(name, f"roce_{host.netdev}:1") for name in ("rc_verbs", "ud_verbs")}
    assert "Connection manager: rdmacm" in output and "ERROR" not in output


def fi_pingpong(ends, endpoint, prefix=""):
    size = 1024 if endpoint == "dgram" else 65536
    with expect_traffic(ends, 2 * 50 * size):
        output = run_tool(*ends, f"{prefix}fi_pingpong -p verbs -c -e {endpoint} -I 50 -S {size}")
    assert re.search(r"^\d+k +50 +=50 ", output, re.M), output
