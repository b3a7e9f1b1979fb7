"""The tarball. tests/interop/test_systems.py runs it on other systems."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.harness.containers import PERFTEST, tarball, unpack_bundle
from tests.harness.lab import NOBODY, ROOT, Host, result_rows


@pytest.fixture(scope="module")
def bundle(shared_lab):
    return unpack_bundle(shared_lab.dir / "My Downloads: $LIB;é")


def with_own_tmp(lab):
    """Returns a host whose commands see the lab's directories, and a /tmp that goes with those."""
    host, tmp = Host(lab), lab.scratch("/dev/shm")
    tmp.chmod(0o1777)
    host.runtime_dir = tmp / "run time"
    host.prefix = ["sh", "-ec", 'for each in /tmp/verbsd-????????/; do mkdir -p "$0${each#/tmp}";'
                   'mount --bind "$each" "$0${each#/tmp}"; done; mount --rbind "$0" /tmp;'
                   'exec "$@"', tmp, *NOBODY]
    return host, tmp


def test_an_ordinary_user_runs_perftest_from_a_path_that_ld_preload_cannot_hold(lab, bundle):
    script = f'verbsctl() {{ "$BUNDLE/bin/verbsctl" "$@"; }}; {PERFTEST}'
    output = with_own_tmp(lab)[0].run("sh", "-ec", script, env={"BUNDLE": str(bundle)})
    assert result_rows(output)


def test_a_lab(lab, bundle):
    output = with_own_tmp(lab)[0].run(bundle / "bin/verbsctl", "lab", "--hosts", "2", "--check",
                                      "--", "verbsctl", "lab", "exec", "2", "ibv_devinfo")
    assert "roce_eth0" in output and "PORT_ACTIVE" in output


def test_the_link_to_the_shim_is_not_made_in_another_users_directory(lab, bundle):
    host, tmp = with_own_tmp(lab)
    subprocess.run(["install", "-d", "-m", "777", "-o", "1", tmp / "verbsd-65534-shim"], check=True)
    assert "belongs to another user" in host.run(bundle / "bin/verbsctl", "run", "true", status=1)


def test_the_daemon_loads_nothing_of_the_host_or_the_application(lab, bundle):
    foreign, host = lab.scratch(), with_own_tmp(lab)[0]
    for library in (bundle / "libexec/lib").iterdir():
        if not re.match(r"lib(c|dl)\.", library.name):
            (foreign / library.name).write_text("This is no library.")
    theirs = [f"LD_LIBRARY_PATH={foreign}", "LD_PRELOAD=libutil.so.1"]
    program = host.start("env", *theirs, bundle / "bin/verbsctl", "run", "sh", "-c",
                         "env; echo done; exec cat", stdin=subprocess.PIPE)
    program.until_it_says("done")
    assert all(variable in program.output for variable in theirs) and "HIDDEN" not in program.output

    daemon = Path(f"/proc/{host.report('status')['pid']}")
    mapped = re.findall(r"^\S+ r.xp .*? (/.*)", (daemon / "maps").read_text(), re.M)
    assert mapped and [path for path in mapped if not path.startswith(str(bundle))] == []
    # A shared DPDK would load the drivers in the host's directory of plugins.
    assert [path for path in mapped if "librte" in path] == []
    assert (daemon / "comm").read_text() == "verbsd\n"


def test_the_daemon_runs_in_a_root_that_has_nothing_else(lab, bundle):
    daemon = Host(lab).start("bwrap", "--die-with-parent", "--ro-bind", bundle, "/verbsd", "--proc",
                             "/proc", "--tmpfs", "/dev/shm", "/verbsd/bin/verbsd", "--netdev", "lo")
    daemon.until_it_says("ready")


@pytest.mark.parametrize("link", ["af_packet", "af_xdp", "dpdk"])
def test_the_bundle_has_the_drivers_for_each_link(lab, bundle, link):
    host, _ = lab.cabled_hosts(links=(link, None))
    lab.verbsd = bundle / "bin/verbsd"
    host.start_daemon()
    assert host.device()["link"] == link


def test_the_recipe_for_a_ci_job(lab):
    """Its first two steps fetch the user's source and rdma-core."""
    recipe = yaml.safe_load((ROOT / "deploy/ci/github-actions.yml").read_text())
    (lab.dir / "Makefile").write_text("check:\n\tibv_devinfo -d rxe0")
    paths = lab.dir / "paths"
    paths.write_text("/usr/bin\n")
    for step in recipe["jobs"]["rdma-tests"]["steps"][2:]:
        script = step["run"].replace("${{ vars.VERBSD_BUNDLE_URL }}", tarball().as_uri())
        output = Host(lab).run("env", f"PATH={':'.join(paths.read_text().splitlines())}",
                               f"RUNNER_TEMP={lab.dir}", f"GITHUB_PATH={paths}",
                               "bash", "-ec", script)
    assert "PORT_ACTIVE" in output


def test_each_work_in_the_bundle_has_its_licence(bundle):
    licences = bundle / "share/licenses"
    works = re.findall(r"^([\w.+-]+)=", (licences / "SOURCES").read_text(), re.M)
    assert {"abseil", "cli11", "dpdk", "glibc", "libisal", "nlohmann-json3", "systemd"} < set(works)
    assert any(work.startswith("boost") for work in works)
    for work in works:
        text = (licences / f"{work}.copyright").read_text()
        for name in re.findall(r"/usr/share/common-licenses/([\w.-]*\w)", text):
            assert (licences / "common-licenses" / name).exists(), work


@pytest.mark.parametrize("program", ["verbsd", "verbsctl"])
def test_the_version_names_the_release_and_the_commit(lab, bundle, program):
    release = re.search(r"^  version: '(.*)'", (ROOT / "meson.build").read_text(), re.M)[1]
    commit = (ROOT / "config/archived-commit").read_text().strip()
    if commit.startswith("$"):
        commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True,
                                capture_output=True).stdout.strip() or "unknown"
    for path in (getattr(lab, program), bundle / "bin" / program):
        output = subprocess.check_output([path, "--version"], text=True)
        assert output.replace("-dirty", "") == f"{program} {release} (commit {commit})\n"
