"""The applications that take longer, or that need more installed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import applications as app
from tests.applications import MIB, moving, on
from tests.lab import run_pair, serve


@pytest.fixture(scope="module")
def hosts(shared_lab):
    return serve(shared_lab.cabled_hosts())


def test_open_mpi_over_ucx(hosts):
    lab = hosts[0].lab
    subprocess.run(["mpicc", "-O1", "-Wall", "-Werror", Path(__file__).parent / "mpi_check.c",
                    "-o", lab.dir / "mpi-check"], check=True)
    # What ssh would do. Each host needs a name of its own too.
    agent = lab.dir / "remote-shell"
    agent.write_text(f'#!/bin/sh\nhost=$1; shift\nexec env VERBSD_RUNTIME_DIR="{lab.dir}/$host" '
                     'ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"\n')
    agent.chmod(0o755)
    with moving(hosts, 8 * MIB):
        output = hosts[0].run(
            agent, hosts[0].name, "mpirun --allow-run-as-root --bind-to none -n 4 --host",
            ",".join(f"{host.name}:2" for host in hosts), f"--mca plm_rsh_agent {agent}",
            "--mca pml ucx --mca osc ucx --mca btl self -x UCX_TLS=rc_verbs,ud_verbs,self",
            # Open MPI takes UCX only for devices of one maker, unless it is told otherwise.
            "--mca opal_common_ucx_devices any", lab.verbsctl, "run ./mpi-check")
    assert sorted(output.splitlines()) == [f"rank {rank} is content" for rank in range(4)]


RC = ["rc_bw", "rc_bi_bw", "rc_lat", "rc_rdma_read_bw", "rc_rdma_read_lat", "rc_rdma_write_bw",
      "rc_rdma_write_lat", "rc_rdma_write_poll_lat", "rc_compare_swap_mr", "rc_fetch_add_mr",
      "ver_rc_compare_swap", "ver_rc_fetch_add"]


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
@pytest.mark.parametrize("test", RC)
def test_qperf(hosts, transport, test):
    ends = on(transport, hosts)
    with moving(ends, 1000):
        output = run_pair(*ends, "qperf", f"qperf {ends[0].ipv4} -cm1 -t 1 {test}",
                          server_ends=False)
    assert re.search(r"(bw|latency|msg_rate) += +[\d.]+ ", output), output


@pytest.fixture(scope="module")
def newer():
    """The folder of conda-forge's programs, which bring their own rdma-core."""
    if not shutil.which("micromamba"):
        pytest.skip("conda-forge's builds need micromamba")
    prefix = Path.home() / ".cache/verbsd/conda-forge"
    if not prefix.exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "--override-channels",
                        "-c", "conda-forge", "rdma-core", "ucx", "libfabric"], check=True)
    assert f"{prefix}/" in re.search(
        r"libibverbs.*", subprocess.check_output(["ldd", prefix / "bin/rping"], text=True))[0]
    return f"{prefix}/bin/"


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_newer_rdma_core(hosts, newer, transport):
    ends = on(transport, hosts)
    common = f"-a {ends[0].ipv4} -C 10 -V -S 5000"
    with moving(ends, 20 * 5000):
        run_pair(*ends, f"{newer}rping -s {common}", f"{newer}rping -c {common}")


def test_newer_ucx(hosts, newer):
    app.ucx_info(hosts[0], newer)
    for test, size in app.UCX_TESTS:
        app.ucx_perftest(on("roce", hosts), test, size, newer)


@pytest.mark.parametrize("transport, endpoint", app.FABRIC_ENDPOINTS)
def test_newer_libfabric(hosts, newer, transport, endpoint):
    app.fi_pingpong(on(transport, hosts), endpoint, newer)
