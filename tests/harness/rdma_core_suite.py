"""Runs rdma-core's own pyverbs test suite."""

import gzip
import re
import shutil
import sys
from pathlib import Path

SUITE = Path("/usr/share/doc/rdma-core/tests")


def unpack_suite(folder):
    shutil.copytree(SUITE, folder / "tests", dirs_exist_ok=True)
    for packed in (folder / "tests").glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder / "tests" / "run_tests.py"


def let_the_write_arrive(folder):
    """The suite reads a WRITE's target as soon as the writer has its completion, which on iWARP
    proves no arrival. This has it wait until the old bytes are gone, and then check the new."""
    path = folder / "tests/rdmacm_utils.py"
    branch = "            if remote_op == 'write':\n"
    wait = "                while b's' in self.cm_res.mr.read(msg_size, 0): pass\n"
    assert path.read_text().count(branch) == 1
    path.write_text(path.read_text().replace(branch, branch + wait))


def run_suite(host, device, *names):
    """Each test's outcome, by name. None may fail."""
    selection = [name.removeprefix("tests.") for name in names]
    runner = unpack_suite(host.lab.dir)
    if getattr(host, "is_iwarp", False):
        let_the_write_arrive(host.lab.dir)
    output = host.start_rdma(sys.executable, runner, "-v", "--dev", device, "--gid", "1",
                             *selection).finish(seconds=600)
    outcome = r"^test\w+ \((tests[\w.]+)\).*?(?:\.\.\. |\n)(ok$|skipped|FAIL|ERROR)"
    return dict(re.findall(outcome, output, re.M | re.S))
