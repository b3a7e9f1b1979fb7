"""The bundle on older and newer systems than the one that built it."""

import functools
import re
import shlex
import shutil

import pytest

from tests.harness.applications import conda_forge
from tests.harness.containers import PERFTEST, cm_exchange, tarball, unpack_bundle
from tests.harness.daemon_tools import loopback_host
from tests.harness.lab import ROOT, Host, result_rows, run_pair, run_tool
from tests.harness.systems import clean_root, in_root, install, run

DEBIAN = {"11": "bullseye", "12": "bookworm", "13": "trixie"}


@pytest.fixture(scope="module")
def debian(shared_lab):
    @functools.cache
    def root_of(release):
        root = clean_root(DEBIAN[release], shared_lab.dir / release)
        install(root, "ibverbs-providers", "ibverbs-utils", "rdmacm-utils", "perftest")
        shutil.copy(tarball(), root / "verbsd.tar.gz")
        in_root(root, "useradd -m someone")
        as_user(root, "mkdir 'My Downloads'; tar -xf /verbsd.tar.gz -C 'My Downloads'")
        return root

    return root_of


def as_user(root, script):
    script = f'cd; PATH=$(echo "$HOME/My Downloads"/*/bin):$PATH; {script}'
    return in_root(root, f"runuser -u someone -- sh -ec {shlex.quote(script)}")


@pytest.mark.parametrize("release", DEBIAN)
def test_an_ordinary_user_unpacks_the_bundle_and_runs_perftest(debian, release):
    root = debian(release)
    assert (root / "etc/debian_version").read_text().startswith(release)
    assert [path for name in ("rte_", "absl", "prometheus")
            for path in (root / "usr/lib").rglob(f"lib{name}*")] == []
    assert result_rows(as_user(root, PERFTEST))


@pytest.mark.parametrize("release", ["11", "13"])
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq", "xsrq"])
def test_each_kind_of_qp_with_that_systems_rdma_core(debian, release, kind):
    """On Debian 11, MALLOC_CHECK_ finds a write past one of the provider's smaller objects."""
    script = PERFTEST.replace("ib_write_bw -F -n 100 -d roce_lo -x 1",
                              f"env MALLOC_CHECK_=3 ibv_{kind}_pingpong -d roce_lo -g 1 -n 50 -e")
    assert re.search("50 iters in|^success", as_user(debian(release), script), re.M)


@pytest.mark.parametrize("release", ["11", "13"])
@pytest.mark.parametrize("device", ["roce_lo", "iwarp_lo"])
def test_the_cm_with_that_systems_rdma_core(debian, release, device):
    assert "rdma_client: end 0" in as_user(debian(release), cm_exchange(device))


def test_the_bundle_finds_a_group_through_the_name_service_compat(debian):
    assert "ready" in in_root(debian("11"), """
        echo group: compat >/tmp/nsswitch.conf; mount --bind /tmp/nsswitch.conf /etc/nsswitch.conf
        export VERBSD_RUNTIME_DIR=/tmp/compat
        /home/*/*/*/bin/verbsd --private --socket-group users 2>&1""")


@pytest.fixture(scope="module")
def conda():
    """conda-forge's rdma-core, and the glibc 2.28 that it takes from a rebuild of RHEL 8."""
    prefix = conda_forge("sysroot_linux-64=2.28")
    return prefix, prefix / "x86_64-conda-linux-gnu/sysroot"


@pytest.fixture(scope="module")
def probe(shared_lab, conda):
    prefix, sysroot = conda
    run("gcc", "-O1", "-Wall", "-Werror", f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64",
        f"-I{prefix}/include", ROOT / "tests/programs/old_glibc.c", prefix / "lib/libibverbs.so",
        f"-L{sysroot}/lib64", "-ldl", "-Wl,--allow-shlib-undefined", "-o", shared_lab.dir / "probe")
    return shared_lab.dir / "probe"


def test_the_wrappers_on_debian_11(debian, probe):
    shutil.copy(probe, debian("11"))
    assert as_user(debian("11"), "verbsctl run /probe") == "glibc 2.31\n"


def test_conda_forges_rdma_core_on_glibc_2_28(lab, conda, probe):
    prefix, sysroot = conda
    bundle = unpack_bundle(lab.dir / "bundle")
    lab.verbsd, lab.verbsctl = bundle / "bin/verbsd", bundle / "bin/verbsctl"
    host = loopback_host(lab)
    old = f"{sysroot}/lib64/ld-2.28.so --library-path {sysroot}/lib64:{prefix}/lib"
    assert host.start_rdma(*old.split(), probe).finish() == "glibc 2.28\n"
    for kind in ("rc", "ud"):
        command = f"{old} {prefix}/bin/ibv_{kind}_pingpong -d roce_lo -g 1 -c -n 50 -e"
        assert "50 iters in" in run_tool(host, host, command)
    for device in ("roce_lo", "iwarp_lo"):
        rping = f"env VERBSD_DEVICES={device} {old} {prefix}/bin/rping -a 127.0.0.1 -C 5 -V"
        assert "rdma-ping-4" in run_pair(host, host, f"{rping} -s", f"{rping} -c -v")


def test_a_private_daemon_starts_in_gvisor(lab):
    """Debian's gVisor cannot write /proc/self/mem, so no data can move in it."""
    verbsctl = unpack_bundle(lab.dir / "bundle") / "bin/verbsctl"
    assert "roce_lo" in Host(lab).run(
        "runsc", "--root", lab.dir / "state", "--network=none", "--ignore-cgroups", "do",
        "sh", "-c", f"{verbsctl} run ibv_devices")
