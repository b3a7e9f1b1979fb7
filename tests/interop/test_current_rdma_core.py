"""The current rdma-core, from Debian unstable, with its own test suite. Debian 12 has version 44,
and conda-forge's package has neither pyverbs nor the suite."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import gtest
from tests.harness.applications import ends_on
from tests.harness.guests import VerbsdGuest
from tests.harness.rdma_core_suite import SUITE, outcomes, unpack_suite

# The suite runs `rdma`, `ip`, `ls` and `cat`, and api-tests needs the C++ library.
PACKAGES = ["python3-pyverbs", "ibverbs-providers", "iproute2", "coreutils", "libstdc++6"]
# What a skipped test may need, and the tests that need it.
MISSING = {
    "a vendor's own verbs": r"\.test_(mlx5|efa|cuda)",
    "verbs that only mlx5 has": r"\.test_(dmah|shared_pd|tag_matching)\.",
    "a NIC's PTP clock": r"\.test_phc_timestamp\.",
    "raw packets": r"\.test_(flow|rss_traffic)\.|_raw_",
    "device memory": r"\.(DM|DeviceMemory|SharedDM)\w*\.",
    "dma-buf": r"\.DmaBuf|_bounce_device",
    "huge pages, which the guest has": r"_huge_",
}


def download(root, scratch):
    """Unpacks the packages and all that they need, and leaves the host's own apt state alone."""
    mirror = subprocess.check_output(["apt-get", "indextargets", "--format", "$(REPO_URI)",
                                      "Label: Debian"], text=True).split()[0]
    (scratch / "sources.list").write_text(
        f"deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} unstable main\n")
    (scratch / "status").touch()
    for folder in ("empty", "lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True)
    settings = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "empty", "Cache": "",
                "State::Lists": "lists", "State::status": "status"}
    apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root",
           *(f"-oDir::{name}={scratch / path}" for name, path in settings.items())]
    for step in (["update"], ["install", "--download-only", "--no-install-recommends", *PACKAGES],
                 ["download", "rdma-core"]):
        subprocess.run(apt + step, cwd=scratch, check=True)
    for package in list(scratch.rglob("*.deb")):
        subprocess.run(["dpkg", "-x", package, scratch / "root"], check=True)
    unpack_suite(scratch / "root", scratch / "root" / SUITE.relative_to("/"))
    (scratch / "root").rename(root)


@pytest.fixture(scope="module")
def unstable():
    root = Path.home() / ".cache/verbsd/debian-unstable"
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            download(root, Path(scratch))
    return root


def start_in(root, host, *command):
    """Runs a command under the shim, with the root's /usr in place of the host's."""
    return host.start_rdma("unshare", "--mount", "sh", "-c",
                           'mount --bind "$0/usr" /usr && PATH=/usr/bin exec "$@"', root, *command)


def run_suite(root, host, device, *selection):
    return outcomes(start_in(root, host, "python3", "-B", root / "tests/run_tests.py", "-v",
                             "--dev", device, "--gid", "1", *selection).finish(seconds=600))


def test_the_suite_skips_only_what_needs_other_hardware(pair, unstable):
    results = run_suite(unstable, pair[0], f"roce_{pair[0].netdev}")
    excused = re.compile("|".join(MISSING.values()))
    assert len(results) >= 390
    assert [name for name, outcome in results.items()
            if outcome != "ok" and not excused.search(name)] == []


def test_the_suites_tests_of_huge_pages(lab, unstable):
    guest = VerbsdGuest(lab, lab.switch())
    guest.shell("echo 16 >/proc/sys/vm/nr_hugepages")
    with guest.serving("eth0"):
        results = run_suite(unstable, guest, "roce_eth0", "-k", "*odp*huge*", "-k",
                            "huge_page_traffic")
    assert list(results.values()) == ["ok"] * 4


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_the_verbs_that_the_provider_lacks(pair, unstable, transport):
    cases = [case for case in gtest.cases_for(transport)
             if re.match(r"(Advice|Objects|Reregistration)\.", case)]
    assert cases
    for case in cases:
        gtest.check(start_in(unstable, ends_on(transport, pair)[0],
                             *gtest.command("api-tests", case)).finish())
