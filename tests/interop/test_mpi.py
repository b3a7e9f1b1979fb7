"""Open MPI and MPICH run programs/mpi_check.c, whose four ranks check every byte."""

import functools
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.harness import guide
from tests.harness.applications import conda_forge, ends_on, expect_traffic, findings_of
from tests.harness.lab import MIB, ROOT, Host, assert_no_warnings, serve
from tests.harness.prometheus import METRICS, watch

OPEN_MPI = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "4"]


def debian():
    return Path("/usr")


open_mpi_5, mpich = (functools.partial(conda_forge, name) for name in ("openmpi", "mpich"))


@pytest.fixture(scope="module")
def pair(shared_lab):
    """The network is healthy, so no job may cause a warning or an alert."""
    hosts = serve(shared_lab.cabled_hosts(), METRICS)
    assert_no_alerts = watch(*hosts)
    yield hosts
    try:
        assert_no_alerts()
    finally:
        assert_no_warnings(hosts)


def build(lab, prefix):
    program = lab.dir / "mpi-check"
    subprocess.run([prefix / "bin/mpicc", "-O1", "-Wall", "-Werror", f"-Wl,-rpath,{prefix}/lib",
                    ROOT / "tests/programs/mpi_check.c", "-o", program],
                   env=os.environ | {"OMPI_CC": "gcc", "MPICH_CC": "gcc"}, check=True)
    return program


def assert_all_are_content(output):
    said = sorted(re.findall(r"^rank .*", output, re.M))
    assert said == [f"rank {rank} is content" for rank in range(4)], output


def run_on_both(pair, transport, prefix, launcher):
    """Runs two ranks on each host. `launcher` gets the list of hosts and the remote shell."""
    lab = pair[0].lab
    shell, rank = lab.dir / "remote-shell", lab.dir / "rank"
    # This stands in for ssh. Each host also needs a hostname of its own.
    shell.write_text('#!/bin/sh\nhost=$1; shift\n'
                     'exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"\n')
    devices = "".join(f"{host.name}) device={transport}_{host.netdev};; " for host in pair)
    rank.write_text(f"#!/bin/sh\ncase $(hostname) in {devices}esac\n"
                    f"VERBSD_RUNTIME_DIR={lab.run_dir}/$(hostname) "
                    f"exec {lab.verbsctl} run --device $device {build(lab, prefix)}\n")
    for script in (shell, rank):
        script.chmod(0o755)
    hosts = ",".join(f"{host.name}:2" for host in pair)
    with expect_traffic(ends_on(transport, pair), 8 * MIB):
        assert_all_are_content(pair[0].run(shell, pair[0].name, launcher(hosts, shell), rank))


# By default, Open MPI uses UCX only for one vendor's devices.
UCX = "--mca pml ucx --mca osc ucx --mca btl self --mca opal_common_ucx_devices any"
# Open MPI's ofi BTL takes libfabric's ofi_rxd, where MPI_Accumulate from several ranks hangs. It
# does so with FI_PROVIDER=udp too. Without that BTL, one-sided operations go over TCP.
LIBFABRIC = "--mca pml cm --mca osc rdma --mca btl ^ofi -x FI_PROVIDER=verbs"


@pytest.mark.parametrize("release, transport, options", [
    pytest.param(debian, "roce", f"{UCX} -x UCX_TLS=rc_verbs,ud_verbs,self", id="4-ucx"),
    # UCX 1.22 cannot put over rc_verbs: see test_the_programs_own_faults_show_on_rxe_too.
    pytest.param(open_mpi_5, "roce",
                 f"{UCX} --mca opal_common_ucx_tls any -x UCX_TLS=ud_verbs,self", id="5-ucx"),
    pytest.param(open_mpi_5, "roce", LIBFABRIC, id="5-libfabric-roce"),
    # libfabric offers no immediate data on any iWARP device.
    pytest.param(open_mpi_5, "iwarp", f"{LIBFABRIC} --mca mtl_ofi_tag_mode ofi_tag_1",
                 id="5-libfabric-iwarp")])
def test_open_mpi(pair, release, transport, options):
    prefix = release()
    run_on_both(pair, transport, prefix, lambda hosts, shell: " ".join([
        f"{prefix}/bin/mpirun", *OPEN_MPI, f"--host {hosts} --mca plm_rsh_agent {shell}",
        "--mca mpi_yield_when_idle 1", options]))


@pytest.mark.parametrize("transport, options", [
    pytest.param("roce", "UCX_TLS=rc_verbs,ud_verbs,self", id="ucx"),
    pytest.param("roce", "MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=verbs", id="libfabric-roce"),
    pytest.param("iwarp", "MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=verbs "
                 "MPIR_CVAR_CH4_OFI_ENABLE_DATA=0", id="libfabric-iwarp")])
def test_mpich(pair, transport, options):
    prefix = mpich()
    run_on_both(pair, transport, prefix, lambda hosts, shell: (
        f"{options} {prefix}/bin/mpiexec -n 4 -hosts {hosts} -launcher rsh -launcher-exec {shell} "
        f"-iface {pair[0].netdev}"))


def test_open_mpi_with_no_options_on_a_private_daemon(lab):
    """The ranks take different devices, and their one-sided operations use GID 0."""
    host, elsewhere, prefix = Host(lab), Host(lab), open_mpi_5()
    for netdev, subnet in (("docker0", "198.51.100"), ("eth0", "192.0.2")):
        host.add_veth(netdev, elsewhere, netdev)
        host.configure(netdev, 1, subnet=subnet)
        elsewhere.ip(f"link set {netdev} up")
    # The lease keeps the daemon, and so its counters, beyond the run.
    host.start_rdma("sh", "-c", "echo up; exec sleep 600").until_it_says("up")
    assert_all_are_content(host.start_rdma(prefix / "bin/mpirun", *OPEN_MPI, build(lab, prefix),
                                           "--no-accumulate").finish())
    received = [host.counters(device)["rcvd_bytes"] for device in ("roce_docker0", "roce_eth0")]
    assert min(received) >= 4 * MIB


def test_the_guides_job_in_a_lab_at_two_percent_loss_with_no_root(lab):
    assert guide.follow(lab, lambda block: "mpirun" in block, ROOT / "tests/programs/mpi_check.c")


def test_open_mpi_gets_only_ucxs_finding_from_the_checker(lab):
    output = Host(lab).run(
        lab.verbsctl, "lab", "--hosts", "2", "--check", "--require-traffic", "--", "mpirun",
        *OPEN_MPI, "--host", "host1:2,host2:2", "--mca", "plm_rsh_agent", "verbsctl lab exec",
        *f"{UCX} --mca mpi_yield_when_idle 1 -x UCX_TLS=rc_verbs,ud_verbs,self".split(),
        build(lab, debian()), status=None)
    assert_all_are_content(output)
    assert all(finding.startswith("receive]") for finding in findings_of(output)), output


def test_mpich_in_a_lab(lab):
    prefix = mpich()
    assert_all_are_content(Host(lab).run(
        "env", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=verbs", "VERBSD_DEVICES=roce_eth0",
        lab.verbsctl, "lab", "--hosts", "2", "--fault", "drop=2%", "--check", "--require-traffic",
        "--", prefix / "bin/mpiexec", "-n", "4", "-hosts", "host1,host2", build(lab, prefix)))


def test_open_mpi_5_in_a_lab(lab):
    prefix = open_mpi_5()
    assert_all_are_content(Host(lab).run(
        lab.verbsctl, "lab", "--hosts", "4", "--fault", "drop=2%", "--require-traffic", "--",
        prefix / "bin/mpirun", *OPEN_MPI, "--host", "host1,host2,host3,host4",
        *f"{LIBFABRIC} --mca mpi_yield_when_idle 1 -x VERBSD_DEVICES=roce_eth0".split(),
        build(lab, prefix)))
