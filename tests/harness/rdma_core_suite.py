"""Runs rdma-core's own pyverbs test suite."""

import gzip
import re
import shutil
import sys
from pathlib import Path

SUITE = Path("/usr/share/doc/rdma-core/tests")
# If Python's cycle collector frees pyverbs 56's objects, it closes a context before its CQs, and
# crashes, as it does on rxe. So the suite runs with no collection, even at exit.
WITHOUT_COLLECTOR = """
import atexit, gc, os, runpy, sys
gc.disable()
atexit.register(gc.freeze)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def unpack_suite(directory, suite=SUITE):
    shutil.copytree(suite, directory / "tests", dirs_exist_ok=True)
    for packed in (directory / "tests").glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return directory / "tests" / "run_tests.py"


def patch_write_race(directory):
    """Patches the suite to wait for a WRITE's data before checking it. Unpatched, it reads the
    target once the writer has its completion, which on iWARP does not imply arrival."""
    path = directory / "tests/rdmacm_utils.py"
    branch = "            if remote_op == 'write':\n"
    wait = "                while b's' in self.cm_res.mr.read(msg_size, 0): pass\n"
    assert path.read_text().count(branch) == 1
    path.write_text(path.read_text().replace(branch, branch + wait))


def run_suite(host, device, *names):
    """Runs the named tests, or all, and returns each one's outcome by name. None may fail."""
    selection = [name.removeprefix("tests.") for name in names]
    runner = unpack_suite(host.lab.dir)
    if getattr(host, "is_iwarp", False):
        patch_write_race(host.lab.dir)
    return outcomes(host.start_rdma(sys.executable, "-c", WITHOUT_COLLECTOR, runner, "-v", "--dev",
                                    device, "--gid", "1", *selection).finish(seconds=600))


def outcomes(output):
    outcome = r"^test\w+ \((tests[\w.]+)\).*?(?:\.\.\. |\n)(ok$|skipped|FAIL|ERROR)"
    return dict(re.findall(outcome, output, re.M | re.S))
