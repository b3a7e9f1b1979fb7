"""The C++ tests in api/, and rdma-core's own suite, on roce_IF."""

import gzip
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests import gtest
from tests.lab import wait_for

SUITE = Path("/usr/share/doc/rdma-core/tests")


@pytest.mark.parametrize("case", gtest.cases("api-tests"))
def test_case(hosts, case):
    host = hosts[0]
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    wait_for(lambda: not host.resources(), "the daemon to release what the program left")


def unpack_suite(folder):
    shutil.copytree(SUITE, folder / "tests")
    for packed in (folder / "tests").glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder / "tests" / "run_tests.py"


def test_rdma_core_suite(hosts):
    host = hosts[0]
    output = host.start_rdma(sys.executable, unpack_suite(host.lab.dir), "-v",
                             "--dev", f"roce_{host.netdev}", "--gid", "1").finish(seconds=600)
    outcome = r"^test\w+ \((tests[\w.]+)\).*?(?:\.\.\. |\n)(ok$|skipped|FAIL|ERROR)"
    results = dict(re.findall(outcome, output, re.M | re.S))
    required = set((Path(__file__).parent / "rxe-passes.txt").read_text().split())
    cm = {name for name in results if ".test_rdmacm." in name}
    # Prefetching needs the ioctl ABI, and the device has no XRC.
    odp = {name for name in results
           if ".test_odp." in name and not re.search("prefetch|xrc|huge", name)}
    assert (len(required), len(cm), len(odp)) == (87, 10, 8)
    assert [name for name in required | cm | odp if results.get(name) != "ok"] == []
